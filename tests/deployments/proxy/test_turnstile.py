import asyncio

import pytest

from deployments.proxy import turnstile
from deployments.proxy.turnstile import GROUP, Turnstile


def burst(ingress_answers):
    """The methods that reach the ingress just after 40 requests and a probe have come."""

    async def run():
        seen, awake = [], asyncio.Event()

        async def ingress(scope, receive, send):
            seen.append(scope["method"])
            await awake.wait()

        gate = Turnstile(ingress, applies=lambda path: True)
        scopes = [{"type": "http", "method": method, "path": "/"} for method in ["POST"] * 40 + ["GET"]]
        requests = [asyncio.create_task(gate(scope, None, None)) for scope in scopes]
        for _ in range(20):
            await asyncio.sleep(0)
        early = seen[:]
        if ingress_answers:
            awake.set()
        async with asyncio.timeout(20):
            while seen.count("POST") < 40:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        awake.set()
        await asyncio.gather(*requests)
        return early

    return asyncio.run(run())


@pytest.mark.parametrize("ingress_answers", [True, False])
def test_a_probe_passes_a_burst_and_all_of_the_burst_gets_in(monkeypatch, ingress_answers):
    monkeypatch.setattr(turnstile, "_PATIENCE_SECONDS", 100 if ingress_answers else 0.05)
    early = burst(ingress_answers)
    assert "GET" in early
    assert early.count("POST") <= 3 * GROUP
