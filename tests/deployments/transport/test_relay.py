import asyncio

import pytest

from deployments.cli.server_process import free_port
from deployments.transport.relay import Notice, Receiver, Sender
from engine.types import Output

EVENTS = [("a", Notice("replica", running=True)), ("b", Output(7, "東", -0.5, ((7, -0.5), (9, -2.0)), None))]


async def connected(change=lambda address: address):
    got, closed = asyncio.Queue(), asyncio.Queue()
    receiver, sender = Receiver(lambda *item: got.put_nowait(item)), Sender(closed.put_nowait)
    address = change(await receiver.listen("127.0.0.1"))
    await sender.connect(address)
    sender.send([(address, *item) for item in EVENTS])
    return got, closed, address


def test_events_arrive_as_they_were_sent():
    async def scenario():
        got, _, _ = await connected()
        return [await got.get() for _ in EVENTS]

    assert repr(asyncio.run(scenario())) == repr(EVENTS)  # a repr has the type too


def test_a_sender_without_the_secret_is_not_heard_and_learns_of_the_close():
    async def scenario():
        got, closed, address = await connected(lambda address: address._replace(secret=bytes(32)))
        assert await closed.get() == address
        assert got.empty()

    asyncio.run(scenario())


def test_an_ingress_that_cannot_be_reached():
    with pytest.raises(ConnectionError, match="cannot reach the ingress"):
        asyncio.run(connected(lambda address: address._replace(port=free_port())))
