"""Carrying tokens from a scheduler to an ingress: one message per step, holding the tokens of every stream.

A Serve generator per request would cost milliseconds per token, and a long-lived Serve call would count as a
request in routing and scaling. So this is a plain socket. It only makes tokens arrive early: a request's own
Serve call returns all of them when it ends, so a lost connection loses nothing.
"""

import asyncio
import hmac
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

import msgpack

from engine.types import Output

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_MAX_BACKLOG_BYTES = 2**24


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Receiver:
    """The ingress's end. `deliver` gets a request id, an output's index, and the output or None for "admitted"."""

    def __init__(self, deliver: Callable[[str, int, Output | None], None]) -> None:
        self._deliver = deliver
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
                    for request_id, index, output in message:
                        self._deliver(request_id, index, Output(*output) if output else None)


class Sender:
    """The scheduler's end, with one connection to each ingress. It never makes a step wait."""

    def __init__(self) -> None:
        self._writers: dict[Address, asyncio.StreamWriter] = {}
        self._connecting: dict[Address, asyncio.Task[None]] = {}
        self._holding: set[asyncio.Task[None]] = set()

    async def connect(self, address: Address) -> None:
        if address in self._writers:
            return
        if address not in self._connecting:
            self._connecting[address] = asyncio.create_task(self._open(address))
        await asyncio.shield(self._connecting[address])

    def send(self, items: Iterable[tuple[Address, str, int, Output | None]]) -> None:
        messages = defaultdict(list)
        for address, *item in items:
            messages[address].append(item)
        for address, message in messages.items():
            if (writer := self._writers.get(address)) and not writer.is_closing():
                writer.write(msgpack.packb(message))
                if writer.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
                    writer.transport.abort()

    async def _open(self, address: Address) -> None:
        try:
            opening = asyncio.open_connection(address.host, address.port)
            reader, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
        except OSError as error:
            logger.warning("Cannot reach the ingress at %s:%d (%r), so its answers arrive whole.", *address[:2], error)
        else:
            writer.write(address.secret)
            self._writers[address] = writer
            self._holding.add(task := asyncio.create_task(self._forget_when_closed(address, reader)))
            task.add_done_callback(self._holding.discard)
        finally:
            del self._connecting[address]

    async def _forget_when_closed(self, address: Address, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            await reader.read()
        self._writers.pop(address).close()
