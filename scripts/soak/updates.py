"""python -m scripts.soak.updates

Clients send requests without pause while the Serve config is changed in place, again and again, and the Hub is flaky.
Each answer must be wholly that of the version before an update, or wholly that of the version after it.
"""

import argparse
import asyncio
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from deployments.cli.local_ray import local_ray, loopback_environment
from deployments.cli.server_process import free_port
from deployments.settings import Settings
from scripts.gpu_check.checkpoints import write_adapter
from scripts.models.mock_hub import MockHub
from scripts.models.standin import write_standin
from scripts.soak.traffic import ask, good_request

_NAME = "qwen2vl"
_ARGS = {"device": "cpu", "max_batch_total_tokens": 8192, "min_replicas": 2, "min_ingress_replicas": 2}
_PATIENCE_SECONDS = 900


class Application:
    """Deploys configs as `serve deploy` does. Ray is imported late, since it reads its variables on import."""

    def __init__(self, port: int) -> None:
        from ray.serve.context import _get_global_client

        from deployments.cli.serve import start_serve

        start_serve(Settings.model_validate({"port": port}))
        self._serve: Any = _get_global_client()

    async def deploy(self, outcome: str = "RUNNING", **args: Any) -> None:
        from ray.serve.schema import ServeDeploySchema

        surge = [{"name": name, "max_surge_percent": 100} for name in ("Ingress", "Scheduler")]
        config = {"name": _NAME, "import_path": "deployments.app:build", "args": _ARGS | args, "deployments": surge}
        await asyncio.to_thread(self._serve.deploy_apps, ServeDeploySchema.model_validate({"applications": [config]}))
        details = await self._once(lambda details: details["status"] in ("RUNNING", "DEPLOY_FAILED"))
        if details["status"] != outcome:
            sys.exit(f"The config {args} should have ended as {outcome}: {details}")

    async def kill_a_replica(self) -> None:
        def running(details: dict[str, Any]) -> set[int]:
            return {r["pid"] for r in details["deployments"]["Scheduler"]["replicas"] if r["state"] == "RUNNING"}

        victim = min(running(await self._once(lambda _: True)))
        psutil.Process(victim).kill()
        await self._once(lambda details: len(running(details) - {victim}) == _ARGS["min_replicas"])

    async def _once(self, condition: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while True:
                await asyncio.sleep(1)
                details = (await asyncio.to_thread(self._serve.get_serve_details))["applications"][_NAME]
                if condition(details):
                    return details


class Soak:
    def __init__(self, client: httpx.AsyncClient, clients: int, seed: int) -> None:
        self._client, self._clients, self._rng = client, clients, random.Random(seed)
        self._bodies = [good_request(self._rng) for _ in range(12)]
        self._calm: list[tuple[str, str]] = []
        self.problems: list[str] = []

    async def ask_alone(self) -> None:
        self._calm = [await ask(self._client, body, stream=False) for body in self._bodies]

    async def under_load(self, name: str, event: Callable[[], Awaitable[None]], changes_answers: bool) -> None:
        answers: list[tuple[int, object, float]] = []
        started, happening = time.monotonic(), asyncio.ensure_future(event())

        async def client() -> None:
            while not happening.done():
                number, sent = self._rng.randrange(len(self._bodies)), time.monotonic()
                try:
                    answer: object = await ask(self._client, self._bodies[number], stream=self._rng.random() < 0.7)
                except httpx.HTTPError as error:
                    answer = error
                answers.append((number, answer, time.monotonic() - sent))

        await asyncio.gather(happening, *(client() for _ in range(self._clients)))
        seconds, before = time.monotonic() - started, self._calm
        await self.ask_alone()
        wrong = [answer for number, answer, _ in answers if answer not in (before[number], self._calm[number])]
        self.problems += [f"{name}: {answer!r}" for answer in wrong]
        if (before != self._calm) != changes_answers:
            self.problems.append(f"{name}: the answers should {'' if changes_answers else 'not '}have changed.")
        longest = max(each[2] for each in answers)
        print(f"| {name} | {seconds:.0f} | {len(answers)} | {len(wrong)} | {longest:.1f} |", flush=True)


async def soak(hub: MockHub, folder: Path, port: int, args: argparse.Namespace) -> list[str]:
    application = Application(port)
    hub.push("soak/first", folder / "0")
    for name, source in {"second": "2", "adapter": "adapter", "damaged": "damaged"}.items():
        hub.push(f"soak/{name}", folder / source)
    hub.failure_rate, hub.hang_rate, hub.retry_after = args.hub_failures, args.hub_failures / 10, 1
    first, second = ({"model_id": f"soak/{name}"} for name in ("first", "second"))
    adapted = second | {"lora_adapters": "tuned=soak/adapter"}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
        await application.deploy(**first)
        run = Soak(client, args.clients, args.seed)
        await run.ask_alone()
        moved = hub.push("soak/first", folder / "1")
        update, fail = (partial(partial, application.deploy, outcome) for outcome in ("RUNNING", "DEPLOY_FAILED"))
        print("| Event | Seconds | Requests | Lost or wrong | Longest request, s |\n| --- | --- | --- | --- | --- |")
        events: list[tuple[str, Callable[[], Awaitable[None]], bool]] = [
            ("`main` has moved, and a replica is killed", application.kill_a_replica, False),
            ("Another revision", update(**first, revision=moved), True),
            ("Another batch size", update(**first, revision=moved, max_batch_size=16), False),
            ("A misspelt model", fail(model_id="soak/misspelt"), False),
            ("Another model", update(**second), True),
            ("A model whose weights do not load", fail(model_id="soak/damaged"), False),
            ("The model before it, with an adapter", update(**adapted), False),
        ]
        for name, event, changes_answers in events:
            await run.under_load(name, event, changes_answers)
    print(f"\nThe Hub got {len(hub.requests)} requests.")
    return run.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--hub-failures", type=float, default=0.2, help="A tenth as many requests get no answer.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, MockHub(args.seed) as hub, loopback_environment() as loopback:
        folder = Path(temporary)
        for seed in range(3):
            write_standin("tiny", folder / str(seed), seed)
        write_adapter(folder / "2", folder / "adapter", folder / "merged")
        for weights in shutil.copytree(folder / "2", folder / "damaged").glob("*.safetensors"):
            weights.write_bytes(weights.read_bytes()[:1000])
        timeouts = {"HF_HUB_ETAG_TIMEOUT": "10", "HF_HUB_DOWNLOAD_TIMEOUT": "10"}  # the defaults
        os.environ.update(loopback | hub.environment(folder / "cache") | timeouts)
        with local_ray(echo_logs=False):
            problems = asyncio.run(soak(hub, folder, free_port(), args))
    print(*problems or ["Passed."], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
