import asyncio
from itertools import count

import pytest

from deployments.replica.watchdog import Stuck, watch


async def still():
    return [0, 0]


def run(ping, step, timeout=0.05):
    asyncio.run(watch(ping, step, timeout, period=0.01))


def test_a_step_that_makes_no_progress():
    with pytest.raises(Stuck, match="--step-timeout"):
        run(still, lambda: 7)


def test_a_shard_that_does_not_answer():
    with pytest.raises(Stuck, match="did not answer"):
        run(asyncio.Event().wait, lambda: None)


@pytest.mark.parametrize(
    "state",
    [lambda n: ([0, n], 7), lambda n: ([0, 0], n), lambda n: ([0, 0], None)],
    ids=["one long step", "steps without blocks", "idle"],
)
def test_what_is_not_stuck(state):
    pings, now = count(), None

    async def ping():
        nonlocal now
        if (n := next(pings)) == 20:  # several timeouts later
            raise EOFError
        now = state(n)
        return now[0]

    with pytest.raises(EOFError):
        run(ping, lambda: now[1])
