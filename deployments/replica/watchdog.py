"""The watchdog finds a dead or frozen shard, or a stuck step. A stuck collective raises nothing by itself."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

_LONGEST_SILENCE = 20.0


class Stuck(Exception):
    pass


def silence_limit(step_timeout: float) -> float:
    """Returns how long a process may ignore a ping. Pings are answered during a step, so this can be shorter."""
    return min(step_timeout, _LONGEST_SILENCE)


async def watch(
    ping: Callable[[], Awaitable[list[int]]], step: Callable[[], int | None], step_timeout: float, period: float = 1.0
) -> NoReturn:
    """`ping` gives each shard's count of blocks computed, and `step` the running step's number, if one is running.

    Progress is judged block by block, since a whole step can rightly take many minutes on a CPU.
    """
    last, moved = None, time.monotonic()
    while True:
        await asyncio.sleep(period)
        try:
            async with asyncio.timeout(silence_limit(step_timeout)):
                state = await ping(), step()
        except TimeoutError:
            raise Stuck(f"A shard did not answer for {silence_limit(step_timeout):g} seconds.") from None
        if state != last or state[1] is None:
            last, moved = state, time.monotonic()
        elif time.monotonic() - moved > step_timeout:
            raise Stuck(f"A step made no progress for {step_timeout:g} seconds (--step-timeout).")
