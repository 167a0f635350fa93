"""The relay carries tokens from a replica to an ingress, with one frame per step for all of that ingress's requests.

It is a plain socket because a Serve generator per request would cost milliseconds per token, and a long-lived Serve
call would count as a request in routing and scaling. When the socket closes, the replica drops that ingress's
requests. Either the ingress is gone, or it will send them again with the tokens that it has.

Serve can lose the cancellation of a call that it has only just routed. So when an ingress hears of a request that it
no longer wants, it sends the request's id back. Nothing here is pickled, so neither end runs what the other sends.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import msgpack

from deployments.transport.framing import Address, Connection, listen
from engine.types import Output

_MAX_BACKLOG_BYTES = 2**24


class Notice(NamedTuple):
    """A replica sends this when it queues a request, just before the request's first step, and after its last."""

    replica: str
    running: bool


Update = Notice | Output
# A call returns plain tuples. Ray takes several microseconds to pickle each named one, and no step is planned then.
Returned = tuple[tuple[Any, ...], ...]


class Receiver:
    """The ingress's end. `deliver` gets a request's id and its events, in order."""

    def __init__(self, deliver: Callable[[str, Update], None], wants: Callable[[str], bool] = lambda _: True) -> None:
        self._deliver, self._wants = deliver, wants

    async def listen(self, host: str) -> Address:
        listener, address = listen(host)
        self._server = await asyncio.get_running_loop().create_server(lambda: self._accept(address), sock=listener)
        return address

    def _accept(self, address: Address) -> Connection:
        def receive(payload: bytearray) -> None:
            for request_id, is_output, fields in msgpack.unpackb(payload, use_list=False):
                self._deliver(request_id, Output(*fields) if is_output else Notice(*fields))
                if not self._wants(request_id):
                    connection.send(request_id.encode())

        connection = Connection(receive, lambda _: None, address.secret, prompt_peer=True)
        return connection


class Sender:
    """The replica's end, with one connection to each ingress. It never makes a step wait."""

    def __init__(
        self, on_closed: Callable[[Address], None], on_unwanted: Callable[[str], None] = lambda _: None
    ) -> None:
        self._on_closed, self._on_unwanted = on_closed, on_unwanted
        self._packer = msgpack.Packer()
        self._connections: dict[Address, tuple[Connection, asyncio.Task[None]]] = {}

    async def connect(self, address: Address) -> None:
        if address not in self._connections:
            closed = partial(self._closed, address)
            connection = Connection(lambda name: self._on_unwanted(name.decode()), closed, prompt_peer=True)
            self._connections[address] = connection, asyncio.create_task(connection.connect(address))
        connection, connecting = self._connections[address]
        await asyncio.shield(connecting)
        if connection.closed:
            raise ConnectionError(f"The model replica cannot reach the ingress at {address.host} port {address.port}.")

    def send(self, items: Iterable[tuple[Address, str, Update]]) -> None:
        messages = defaultdict(list)
        for address, request_id, event in items:
            messages[address].append((request_id, isinstance(event, Output), event))
        for address, message in messages.items():
            if address not in self._connections:
                continue
            connection, connecting = self._connections[address]
            if connecting.done():
                connection.send(self._packer.pack(message))
                if connection.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
                    connection.transport.abort()

    def _closed(self, address: Address, _: Exception | None) -> None:
        del self._connections[address]
        self._on_closed(address)
