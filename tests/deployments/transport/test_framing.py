import asyncio
from unittest.mock import Mock

import pytest

from deployments.transport import framing
from deployments.transport.framing import Connection, frame

SECRET = bytes(range(32))
PAYLOADS = [b"first", b"", bytes(300)]


def listening(data, chunk):
    """The frames that a listener's end takes from `data`, and whether it hung up."""

    async def scenario():
        frames, transport = [], Mock()
        connection = Connection(frames.append, Mock(), SECRET)
        connection.connection_made(transport)
        for at in range(0, len(data), chunk):
            connection.data_received(data[at : at + chunk])
        await asyncio.sleep(0.01)
        return frames, transport.abort.called

    return asyncio.run(scenario())


@pytest.mark.parametrize("chunk", [1, 7, 33, 1000])
def test_frames_count_only_after_the_secret_however_the_bytes_are_split(chunk):
    frames = b"".join(map(frame, PAYLOADS))
    assert listening(SECRET + frames, chunk) == (PAYLOADS, False)
    assert listening(bytes(32) + SECRET + frames, chunk) == ([], True)


def test_a_peer_that_never_finishes_the_secret_is_dropped(monkeypatch):
    monkeypatch.setattr(framing, "_CONNECT_SECONDS", 0)
    assert listening(SECRET[:-1], 1) == ([], True)
    assert listening(SECRET, 1) == ([], False)
