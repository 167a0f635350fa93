import asyncio
from types import SimpleNamespace

import pytest

from deployments.ingress import RemoteModel


def test_a_disconnect_at_the_moment_that_the_model_answers_is_not_lost():
    async def race():
        answer = asyncio.get_running_loop().create_future()
        method = SimpleNamespace(remote=lambda: answer)
        asking = asyncio.create_task(RemoteModel(SimpleNamespace(options=lambda **_: method)).limits(5))
        await asyncio.sleep(0)
        answer.set_result("limits")
        asking.cancel()
        await asking

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(race())
