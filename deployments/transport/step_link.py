"""The sockets that carry plans from a replica to its shards, and results back.

An actor call for each step would cost milliseconds (docs/performance.md). A plan is one frame with its pickle, followed
by one frame for each large array that the pickle refers to, so that pixels are never copied into the pickle.
"""

import asyncio
import pickle
import socket
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from deployments.transport.framing import Address, Connection, accept, frame, listen, read_frame

_OUT_OF_BAND_BYTES = 2**16


class ShardFailed(Exception):
    pass


class _Failure(NamedTuple):
    traceback: str


class Listener:
    """A shard's end. It takes one connection, and then stops listening."""

    def __init__(self, host: str) -> None:
        self._socket, self.address = listen(host)

    def serve(self, launch: Callable[[Any], Any], answers: bool, overlaps: bool = False) -> None:
        """Launches each plan until the replica leaves or a step raises. An error is always sent back.

        The answer is the `result()` of what `launch` returns. With `overlaps`, another thread waits for that result
        while this one launches the next plan.
        """
        with self._socket:
            peer = accept(self._socket, self.address.secret)
        with peer, peer.makefile("rb") as stream, ThreadPoolExecutor(1) as replies, suppress(ConnectionError):
            frames, send = iter(partial(read_frame, stream), None), partial(_reply, peer)
            reply: Callable[[Callable[[], object]], object] = partial(replies.submit, send) if overlaps else send
            for pickled in frames:
                try:
                    launched = launch(pickle.loads(pickled, buffers=frames))
                except Exception:
                    reply(partial(_Failure, traceback.format_exc()))
                    deque(frames, maxlen=0)  # closing the socket with plans unread could lose the reply
                    return
                if answers:
                    reply(launched.result)


class Links:
    """The replica's end. Every shard gets every plan, and one of them answers."""

    def __init__(self) -> None:
        self._links: list[Connection] = []
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._answered = 0
        self._failure: ShardFailed | None = None

    async def connect(self, addresses: Sequence[Address]) -> None:
        for rank, address in enumerate(addresses):
            self._links.append(Connection(partial(self._received, rank), partial(self._closed, rank)))
            await self._links[-1].connect(address)
            if self._failure:
                raise self._failure

    def send(self, plan: object) -> asyncio.Future[Any]:
        """The future fails as soon as any shard does, since the others may be waiting for that one."""
        result = asyncio.get_running_loop().create_future()
        if self._failure:
            result.set_exception(self._failure)
            return result
        pickled, arrays = _pickled(plan)
        self._waiting.append(result)
        for link in self._links:
            link.send(pickled, arrays)
        return result

    @property
    def running(self) -> int | None:
        """The number of the oldest plan that has no result yet."""
        return self._answered if self._waiting else None

    def close(self) -> None:
        for link in self._links:
            link.transport.abort()

    def _received(self, rank: int, pickled: bytearray) -> None:
        result = pickle.loads(pickled)
        if isinstance(result, _Failure):
            self._fail(ShardFailed(f"Shard {rank} raised an error:\n{result.traceback}"))
        elif not self._failure:
            self._answered += 1
            if not (waiting := self._waiting.popleft()).cancelled():
                waiting.set_result(result)

    def _closed(self, rank: int, error: Exception | None) -> None:
        self._fail(ShardFailed(f"The connection to shard {rank} closed: {error or 'its process has ended'}."))

    def _fail(self, failure: ShardFailed) -> None:
        self._failure = self._failure or failure
        while self._waiting:
            if not (waiting := self._waiting.popleft()).cancelled():
                waiting.set_exception(self._failure)


def _pickled(plan: object) -> tuple[bytes, list[memoryview]]:
    """The plan's pickle, and the large arrays that were left out of it."""
    arrays: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (array := buffer.raw()).nbytes < _OUT_OF_BAND_BYTES:
            return True
        arrays.append(array)
        return False

    return pickle.dumps(plan, 5, buffer_callback=in_band), arrays


def _reply(peer: socket.socket, result: Callable[[], object]) -> None:
    try:
        pickled = pickle.dumps(result(), 5)
    except Exception:  # a GPU reports a kernel's failure only when the host waits for it
        pickled = pickle.dumps(_Failure(traceback.format_exc()), 5)
    peer.sendall(frame(pickled))
