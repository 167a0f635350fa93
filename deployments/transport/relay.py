"""Carrying tokens from a scheduler to an ingress: one message per step, holding the tokens of every request.

A Serve generator per request would cost milliseconds per token, and a long-lived Serve call would count as a
request in routing and scaling. So this is a plain socket. When one closes, the scheduler drops its requests: either
their ingress is gone, or it sends them again with the tokens that it has.

Serve can lose the cancelling of a call that it has only just routed. So an ingress that hears of a request which it no
longer wants writes back its id, as one line.
"""

import asyncio
import hmac
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any, NamedTuple

import msgpack

from engine.types import Output

_CONNECT_SECONDS = 5
_MAX_BACKLOG_BYTES = 2**24


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Notice(NamedTuple):
    """That a replica holds a request: queued, about to run its first step, or past its last."""

    replica: str
    running: bool


Event = Notice | Output
# A call's outputs, as plain tuples. Ray takes several microseconds for each named one, during which no step is planned.
Returned = tuple[tuple[Any, ...], ...]


class Receiver:
    """The ingress's end. `deliver` gets a request's id and its events, in order."""

    def __init__(self, deliver: Callable[[str, Event], None], wants: Callable[[str], bool] = lambda _: True) -> None:
        self._deliver, self._wants = deliver, wants
        self._secret = secrets.token_bytes(32)

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._receive, host, 0)
        return Address(host, self._server.sockets[0].getsockname()[1], self._secret)

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            secret = await asyncio.wait_for(reader.readexactly(len(self._secret)), _CONNECT_SECONDS)
            if not hmac.compare_digest(secret, self._secret):
                return
            messages = msgpack.Unpacker(use_list=False)
            while data := await reader.read(2**16):
                messages.feed(data)
                for message in messages:
                    for request_id, is_output, fields in message:
                        self._deliver(request_id, Output(*fields) if is_output else Notice(*fields))
                        if not (self._wants(request_id) or writer.is_closing()):
                            writer.write(f"{request_id}\n".encode())


class Sender:
    """The scheduler's end, with one connection to each ingress. It never makes a step wait."""

    def __init__(
        self, on_closed: Callable[[Address], None], on_unwanted: Callable[[str], None] = lambda _: None
    ) -> None:
        self._on_closed, self._on_unwanted = on_closed, on_unwanted
        self._packer = msgpack.Packer()
        self._writers: dict[Address, asyncio.StreamWriter] = {}
        self._connections: dict[Address, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def connect(self, address: Address) -> None:
        if address not in self._connections:
            tried = asyncio.Event()
            self._connections[address] = asyncio.create_task(self._hold(address, tried)), tried
        await self._connections[address][1].wait()
        if address not in self._writers:
            raise ConnectionError(f"The model replica cannot reach the ingress at {address.host} port {address.port}.")

    def send(self, items: Iterable[tuple[Address, str, Event]]) -> None:
        messages = defaultdict(list)
        for address, request_id, event in items:
            messages[address].append((request_id, isinstance(event, Output), event))
        for address, message in messages.items():
            if (writer := self._writers.get(address)) and not writer.is_closing():
                writer.write(self._packer.pack(message))
                if writer.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
                    writer.transport.abort()

    async def _hold(self, address: Address, tried: asyncio.Event) -> None:
        with suppress(OSError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                reader, writer = await asyncio.open_connection(address.host, address.port)
            with closing(writer):
                writer.write(address.secret)
                self._writers[address] = writer
                tried.set()
                async for line in reader:
                    self._on_unwanted(line.decode().rstrip())
        tried.set()
        self._writers.pop(address, None)
        del self._connections[address]
        self._on_closed(address)
