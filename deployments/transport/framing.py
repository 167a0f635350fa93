"""The wire format that plans and tokens share.

The side that connects first sends the listener's secret. After that, each frame is an 8-byte length and that many
bytes. A listener decodes nothing before it has the secret.
"""

import asyncio
import hmac
import secrets
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import BufferedIOBase
from typing import Any, NamedTuple

_CONNECT_SECONDS = 5
_LENGTH_BYTES = 8
_SLICE_BYTES = 2**18  # the most of an array that one connection writes in one turn of the event loop
# A peer whose host has vanished closes nothing. So the kernel probes an idle link, and gives up after 30 seconds.
_PROBE_SECONDS, _PROBES = 5, 5
_IDLE_OPTION = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


def listen(host: str) -> tuple[socket.socket, Address]:
    """Opens a free port, and makes a secret for it."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return listener, Address(host, listener.getsockname()[1], secrets.token_bytes(32))


def accept(listener: socket.socket, secret: bytes) -> socket.socket:
    """Blocks until a peer connects and sends the secret."""
    while True:
        peer, _ = listener.accept()
        peer.settimeout(_CONNECT_SECONDS)
        with suppress(OSError):
            if hmac.compare_digest(peer.recv(len(secret)), secret):
                peer.settimeout(None)
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _keep_alive(peer)
                return peer
        peer.close()


def _keep_alive(link: socket.socket) -> None:
    """The peer's kernel answers the probes, so a process that is busy with a long step is not taken for lost."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, getattr(socket, _IDLE_OPTION), _PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


def read_frame(stream: BufferedIOBase) -> bytearray:
    def read(size: int) -> bytearray:
        if stream.readinto(data := bytearray(size)) < size:
            raise ConnectionResetError
        return data

    return read(int.from_bytes(read(_LENGTH_BYTES)))


class Connection(asyncio.Protocol):
    """One end of a socket, on an event loop. Sending never waits. A listener's end is given the `secret` to expect.

    The kernel sends no probes while data is unacknowledged. With `prompt_peer`, Linux gives up on such data as soon as
    it would on the probes. That is only for a peer that always reads, since a full receive buffer counts as silence.
    """

    transport: asyncio.Transport

    def __init__(
        self,
        on_frame: Callable[[bytearray], None],
        on_close: Callable[[Exception | None], None],
        secret: bytes = b"",
        prompt_peer: bool = False,
    ) -> None:
        self._prompt_peer = prompt_peer
        self._on_frame, self._on_close, self._awaited_secret = on_frame, on_close, secret
        self._unsent: deque[bytes | memoryview] = deque()
        self._received = bytearray()
        self._paused = self.closed = False

    async def connect(self, address: Address) -> None:
        """If the listener cannot be reached, this calls `on_close`."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().create_connection(lambda: self, address.host, address.port)
            self.transport.write(address.secret)
        except OSError as error:
            self.connection_lost(error)

    def send(self, payload: bytes, arrays: Sequence[memoryview] = ()) -> None:
        """Each array follows as a frame of its own. It is not copied, and its slices do not hold up the event loop."""
        if not (arrays or self._unsent or self.transport.is_closing()):
            return self.transport.write(frame(payload))
        idle = not self._unsent
        self._unsent.append(frame(payload))
        for array in arrays:
            self._unsent.append(len(array).to_bytes(_LENGTH_BYTES))
            self._unsent += (array[at : at + _SLICE_BYTES] for at in range(0, len(array), _SLICE_BYTES))
        if idle:
            self._write_next()

    def _write_next(self) -> None:
        if self._unsent and not (self._paused or self.transport.is_closing()):
            self.transport.write(self._unsent.popleft())
            if self._unsent:
                asyncio.get_running_loop().call_soon(self._write_next)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        _keep_alive(link := transport.get_extra_info("socket"))
        if self._prompt_peer and sys.platform == "linux":
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _PROBE_SECONDS * (1 + _PROBES))
        if self._awaited_secret:
            asyncio.get_running_loop().call_later(_CONNECT_SECONDS, lambda: self._awaited_secret and transport.abort())

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        asyncio.get_running_loop().call_soon(self._write_next)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if size := len(self._awaited_secret):
            if len(received) < size:
                return
            if not hmac.compare_digest(received[:size], self._awaited_secret):
                return self.transport.abort()
            del received[:size]
            self._awaited_secret = b""
        while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            payload = received[_LENGTH_BYTES:end]
            del received[:end]
            self._on_frame(payload)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed:
            self.closed = True
            self._on_close(error)
