"""Real sockets whose other end falls silent, as when its host loses power. No packet says that it has gone."""

import asyncio
import ctypes
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.transport import framing
from deployments.transport.relay import Notice, Sender
from deployments.transport.step_link import Links, ShardFailed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's socket filters.")

SO_ATTACH_FILTER, BPF_RETURN = 26, 6
GIVES_UP = 2  # seconds, with the settings below


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(framing, "_PROBE_SECONDS", 1)
    monkeypatch.setattr(framing, "_PROBES", 1)


def vanish(peer):
    """The kernel now drops every packet for this socket, and the socket sends none of its own."""
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
    peer.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(keep_nothing)))
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)


async def accepted(connect):
    """The listener's end of what `connect` opens, and its address."""
    listener, address = framing.listen("127.0.0.1")
    with listener:
        await connect(address)
        return framing.accept(listener, address.secret), address


def test_a_replica_drops_a_vanished_ingress_whether_or_not_it_has_tokens_for_it_and_keeps_a_quiet_one():
    async def scenario():
        closed = asyncio.Queue()
        sender = Sender(closed.put_nowait)
        (quiet, _), (idle, idle_at), (busy, busy_at) = [await accepted(sender.connect) for _ in range(3)]
        with quiet, idle, busy:
            vanish(idle)
            vanish(busy)
            sender.send([(busy_at, "a", Notice("replica", running=True))])
            assert {await asyncio.wait_for(closed.get(), 30) for _ in range(2)} == {idle_at, busy_at}
            await asyncio.sleep(0.5)
            assert closed.empty()

    asyncio.run(scenario())


def test_a_replica_gives_up_on_a_vanished_shard_but_not_on_one_that_is_too_busy_to_read():
    async def scenario():
        lost, slow = Links(), Links()
        (gone, _), (busy, _) = [await accepted(lambda at, links=links: links.connect([at])) for links in (lost, slow)]
        with gone, busy:
            pixels = slow.send(bytes(2**25))  # more than the sockets' buffers hold
            step = lost.send("plan")
            await asyncio.sleep(0.3)  # until the plan is acknowledged
            vanish(gone)
            with pytest.raises(ShardFailed, match="timed out"):
                await asyncio.wait_for(step, 30)
            await asyncio.sleep(GIVES_UP / 2)
            assert pixels.cancel()  # it was still waiting

    asyncio.run(scenario())


def test_a_shard_stops_waiting_for_a_vanished_replica():
    listener, address = framing.listen("127.0.0.1")
    with listener, ThreadPoolExecutor(1) as thread, socket.create_connection(address[:2]) as replica:
        replica.sendall(address.secret)
        with framing.accept(listener, address.secret) as shard:
            vanish(replica)
            waiting = thread.submit(shard.recv, 1)
            try:
                assert isinstance(waiting.exception(30), TimeoutError)
            finally:
                replica.close()
