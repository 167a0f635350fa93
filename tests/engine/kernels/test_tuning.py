"""Choosing and storing launch settings, with a clock that the test controls."""

import pytest
import torch

pytest.importorskip("triton")
from engine.kernels.triton import tuning

MILLISECONDS = {(1,): 5.0, (2,): 3.0, (3,): 1.0, (4,): 0.5, (5,): 4.0, (6,): 0.2}
CANDIDATES = list(MILLISECONDS)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Returns the settings that a new process ends up with, and how many it timed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    shared = torch.zeros(2, 2)

    def run(settings):
        if settings == (3,):
            raise RuntimeError("out of resource: shared memory")
        shared[0] = torch.tensor([100.0, settings[0] / 100])
        if settings != (6,):  # candidate 6 never writes this row
            shared[1] = 0.1 if settings != (4,) else 0.09  # candidate 4 gets a row of small values wrong
        return shared

    def started(card="H100"):
        timed = []
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(tuning, "_compile_in_parallel", lambda *args: None)
        monkeypatch.setattr(tuning, "_milliseconds", lambda work: timed.append(work) or MILLISECONDS[work.args[0]])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
        with tuning.tuning(torch.device("cuda")):
            tuning.tuned("known", CANDIDATES, run)
        assert round(100 * float(tuning.tuned("met only while serving", CANDIDATES, run)[0, 1])) == 1
        return round(100 * float(tuning.tuned("known", CANDIDATES, run)[0, 1])), len(timed)

    return started


def test_the_fastest_setting_that_runs_and_is_right_is_kept_for_that_card(start):
    assert [start(), start(), start("L4")] == [(2, 3), (2, 0), (2, 3)]


def test_a_damaged_file_is_tuned_again(start, tmp_path):
    start()
    [path] = (tmp_path / "qwen2vl").iterdir()
    path.write_text('{"known": ')
    assert [start(), start()] == [(2, 3), (2, 0)]


def test_a_folder_that_cannot_be_written_does_not_stop_the_start(start, tmp_path):
    (tmp_path / "qwen2vl").write_text("a file")
    assert [start(), start()] == [(2, 3), (2, 3)]
