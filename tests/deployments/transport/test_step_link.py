"""The scheduler's sockets to its shards, with threads as the shards."""

import asyncio
import pickle
import socket
import threading
from contextlib import asynccontextmanager, suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.transport.framing import frame
from deployments.transport.step_link import Links, Listener, ShardFailed


def serving(step, answers=True, read=lambda launched: launched, overlaps=False):
    def serve():
        with suppress(SystemExit):
            listener.serve(lambda plan: SimpleNamespace(result=partial(read, step(plan))), answers, overlaps)

    listener = Listener("127.0.0.1")
    threading.Thread(target=serve, daemon=True).start()
    return listener.address


@asynccontextmanager
async def linked(*addresses):
    links = Links()
    async with asyncio.timeout(30):
        await links.connect(addresses)
        yield links
    links.close()


def test_plans_of_any_size_reach_every_shard_in_order():
    pixels = np.random.default_rng(0).integers(256, size=(2, 1500, 1001, 3), dtype=np.uint8)
    plans, seen, go = (
        [[np.arange(3)], [pixels[0], np.arange(2), pixels[1]], [], [pixels[0, ::2]]],
        [],
        threading.Event(),
    )

    async def scenario():
        async with linked(serving(lambda plan: go.wait() and plan), serving(seen.append, answers=False)) as links:
            results = [links.send(plan) for plan in plans]
            while len(seen) < len(plans):  # noqa: ASYNC110
                await asyncio.sleep(0.01)  # one shard reads nothing, and holds up neither the loop nor the other
            assert links.running == 0
            go.set()
            answers = await asyncio.gather(*results)
            assert links.running is None
            return answers

    np.testing.assert_equal(asyncio.run(scenario()), plans)
    np.testing.assert_equal(seen, plans)


@pytest.mark.parametrize(
    ("fate", "told"), [(KeyError("lost page"), "(?s)Shard 1 .*lost page"), (SystemExit, "1 closed")]
)
def test_one_shards_failure_fails_every_step_while_the_other_is_stuck(fate, told):
    stuck = threading.Event()

    def fail(plan):
        raise fate

    async def scenario():
        async with linked(serving(lambda plan: stuck.wait()), serving(fail, answers=False)) as links:
            for result in [links.send(1), links.send(2)]:
                with pytest.raises(ShardFailed, match=told):
                    await result
            with pytest.raises(ShardFailed, match=told):
                await links.send(3)

    asyncio.run(scenario())
    stuck.set()


def test_on_a_gpu_the_next_plan_is_launched_before_the_last_ones_result_is_read():
    second = threading.Event()

    def read(number):
        if not second.wait(20) or number == 3:
            raise RuntimeError("an illegal memory access")
        return number

    async def scenario():
        address = serving(lambda number: (number == 2 and second.set()) or number, read=read, overlaps=True)
        async with linked(address) as links:
            assert await asyncio.gather(links.send(1), links.send(2)) == [1, 2]
            with pytest.raises(ShardFailed, match="illegal memory access"):
                await links.send(3)

    asyncio.run(scenario())


def test_a_result_that_nobody_waits_for_is_not_given_to_the_next_step():
    async def scenario():
        async with linked(serving(str)) as links:
            links.send(1).cancel()
            return await links.send(2)

    assert asyncio.run(scenario()) == "2"


def test_only_the_holder_of_the_secret_is_heard_and_then_nothing_listens():
    seen = []
    address = serving(seen.append)
    with socket.create_connection(address[:2]) as stranger, suppress(ConnectionError):
        stranger.sendall(bytes(32) + frame(pickle.dumps("stranger")))
        assert not stranger.recv(1)

    async def scenario():
        async with linked(address) as links:
            await links.send("scheduler")
            with pytest.raises(ConnectionRefusedError):
                await asyncio.open_connection(*address[:2])

    asyncio.run(scenario())
    assert seen == ["scheduler"]
