"""Carrying plans from a scheduler to its shards, and results back, over a socket to each.

An actor call for each step would cost milliseconds (docs/transport.md). A message is a pickle, followed by the large
arrays that it refers to, so that pixels are never copied into one.
"""

import asyncio
import hmac
import pickle
import secrets
import socket
import struct
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from typing import Any, NamedTuple

from deployments.transport.relay import Address

_CONNECT_SECONDS = 5
_SLICE_BYTES = 2**18  # the most that is written to one shard in one turn of the event loop
_OUT_OF_BAND_BYTES = 2**16
_NUMBER = struct.Struct("!Q")


class ShardFailed(Exception):
    pass


class _Failure(NamedTuple):
    traceback: str


class Listener:
    """A shard's end. It takes one connection, and then stops listening."""

    def __init__(self, host: str) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_bytes(32))

    def serve(self, launch: Callable[[Any], Any], answers: bool, overlaps: bool = False) -> None:
        """Launches each plan until the scheduler leaves or a step raises. An error is always sent back.

        The answer is the `result()` of what `launch` returns. If steps `overlap`, another thread waits for that, while
        this one launches the next.
        """
        with self._accept() as connection, connection.makefile("rb") as stream, ThreadPoolExecutor(1) as replies:
            send = partial(_reply, connection)
            reply: Callable[[Callable[[], object]], object] = partial(replies.submit, send) if overlaps else send
            with suppress(ConnectionError):
                while True:
                    parts = _read_parts(stream)
                    try:
                        launched = launch(pickle.loads(parts[0], buffers=parts[1:]))
                    except Exception:
                        reply(partial(_Failure, traceback.format_exc()))
                        while stream.read(_SLICE_BYTES):  # closing with plans unread could lose the reply
                            pass
                        return
                    if answers:
                        reply(launched.result)

    def _accept(self) -> socket.socket:
        secret = self.address.secret
        with self._socket:
            while True:
                connection, _ = self._socket.accept()
                connection.settimeout(_CONNECT_SECONDS)
                with suppress(OSError):
                    if hmac.compare_digest(connection.recv(len(secret)), secret):
                        connection.settimeout(None)
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        return connection
                connection.close()


class Links:
    """The scheduler's end. Every shard gets every plan, and one of them answers."""

    def __init__(self) -> None:
        self._links: list[_Link] = []
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._answered = 0
        self._failure: ShardFailed | None = None

    async def connect(self, addresses: Sequence[Address]) -> None:
        for rank, (host, port, secret) in enumerate(addresses):
            protocol = partial(_Link, rank, self._answer, self._fail)
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, link = await asyncio.get_running_loop().create_connection(protocol, host, port)
            link.write([secret])
            self._links.append(link)

    def send(self, plan: object) -> asyncio.Future[Any]:
        """The result. It raises as soon as any shard fails, since the others may be waiting for that one."""
        result = asyncio.get_running_loop().create_future()
        if self._failure:
            result.set_exception(self._failure)
            return result
        pieces = _pieces(plan)
        self._waiting.append(result)
        for link in self._links:
            link.write(pieces)
        return result

    @property
    def running(self) -> int | None:
        """The number of the oldest plan that has no result yet."""
        return self._answered if self._waiting else None

    def close(self) -> None:
        for link in self._links:
            link.transport.abort()

    def _answer(self, result: object) -> None:
        if not self._failure:
            self._answered += 1
            if not (waiting := self._waiting.popleft()).cancelled():
                waiting.set_result(result)

    def _fail(self, failure: ShardFailed) -> None:
        self._failure = self._failure or failure
        while self._waiting:
            if not (waiting := self._waiting.popleft()).cancelled():
                waiting.set_exception(self._failure)


class _Link(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, rank: int, answer: Callable[[object], None], fail: Callable[[ShardFailed], None]) -> None:
        self._rank, self._answer, self._fail = rank, answer, fail
        self._unsent: deque[bytes | memoryview] = deque()
        self._received = bytearray()
        self._paused = False

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        idle = not self._unsent
        self._unsent += pieces
        if idle:
            self._write_next()

    def _write_next(self) -> None:
        if self._unsent and not (self._paused or self.transport.is_closing()):
            self.transport.write(self._unsent.popleft())
            if self._unsent:
                asyncio.get_running_loop().call_soon(self._write_next)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._write_next)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := _NUMBER.size + int.from_bytes(received[: _NUMBER.size])):
            message = pickle.loads(received[_NUMBER.size : end])
            del received[:end]
            if isinstance(message, _Failure):
                self._fail(ShardFailed(f"Shard {self._rank} raised an error:\n{message.traceback}"))
            else:
                self._answer(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(ShardFailed(f"The connection to shard {self._rank} closed: {error or 'its process has ended'}."))


def _pieces(plan: object) -> list[bytes | memoryview]:
    """The number of parts, their sizes, and the parts: the pickle and its large arrays."""
    arrays: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (array := buffer.raw()).nbytes < _OUT_OF_BAND_BYTES:
            return True
        arrays.append(array)
        return False

    pickled = pickle.dumps(plan, 5, buffer_callback=in_band)
    head = struct.pack(f"!{2 + len(arrays)}Q", 1 + len(arrays), len(pickled), *map(len, arrays))
    return [head + pickled, *(a[at : at + _SLICE_BYTES] for a in arrays for at in range(0, len(a), _SLICE_BYTES))]


def _read_parts(stream: BufferedIOBase) -> list[bytearray]:
    def read(size: int) -> bytearray:
        if stream.readinto(data := bytearray(size)) < size:
            raise ConnectionResetError
        return data

    [count] = _NUMBER.unpack(read(_NUMBER.size))
    return [read(size) for [size] in _NUMBER.iter_unpack(read(count * _NUMBER.size))]


def _reply(connection: socket.socket, result: Callable[[], object]) -> None:
    try:
        pickled = pickle.dumps(result(), 5)
    except Exception:  # a GPU reports a kernel's failure only when the host waits for it
        pickled = pickle.dumps(_Failure(traceback.format_exc()), 5)
    connection.sendall(_NUMBER.pack(len(pickled)) + pickled)
