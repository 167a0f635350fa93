from deployments.telemetry import status
from deployments.telemetry.status import Serving, ShardStarted


def test_events_are_read_by_kind_and_a_half_written_one_waits(tmp_path, monkeypatch):
    path, shard = tmp_path / "status", ShardStarted(1, "torch", [1, 2], True, False)
    monkeypatch.setenv(status.VARIABLE, str(path))
    status.report(shard)
    assert not status.reported(path, Serving)
    status.report(Serving())
    with path.open("a") as file:
        file.write('["ShardSta')
    assert (status.reported(path, Serving), status.reported(path, ShardStarted)) == ([Serving()], [shard])
