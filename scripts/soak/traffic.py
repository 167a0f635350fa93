"""The requests of a soak, and the ways in which clients send them."""

import asyncio
import json
import random
from contextlib import suppress
from typing import Any

import httpx

from deployments.cli.bench.load import picture_url

Body = dict[str, Any]
ROUTE = "/v1/chat/completions"
_NO_REPEATS = {"vllm_xargs": {"no_repeat_ngram_size": 2}}
_JSON_OBJECT = {"response_format": {"type": "json_object"}}


def good_request(rng: random.Random) -> Body:
    def part() -> Body:
        if rng.random() < 0.6:
            return {
                "type": "text",
                "text": "".join(rng.choices("abc !?é東", k=int(rng.lognormvariate(3.5, 1)) % 600 + 1)),
            }
        return _image(picture_url(rng.randint(20, 400), rng.randint(20, 400), rng.randrange(40)))

    messages: list[Body] = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        messages.append({"role": "user", "content": [part() for _ in range(rng.randint(1, 3))]})
        messages.append({"role": "assistant", "content": "Yes."})
    rules: Any = rng.choice(
        [{"temperature": 0}, {"temperature": 1.2, "top_k": 50}, {"temperature": 1, "presence_penalty": 1}]
    )
    length = {"max_tokens": rng.randint(1, 80), "stop": rng.choice([None, "ab"]), "seed": rng.randrange(2**32)}
    extra: Any = rng.choice(
        [{}, {}, {"priority": rng.randint(-1, 1)}, {"cache_salt": rng.choice("ab")}, _NO_REPEATS, _JSON_OBJECT]
    )
    return {"messages": messages[:-1], **rules, **length, **extra}


def bad_request(rng: random.Random) -> bytes:
    body = good_request(rng)
    damage = rng.choice(
        [
            {"temperature": "hot"},
            {"max_tokens": 10**6},
            {"logit_bias": {"999999": 1}},
            {"messages": [{"role": "user", "content": "x" * 50_000}]},
            {"messages": [{"role": "user", "content": [_image(picture_url(90, 90, 0)[:300])]}]},
            None,
        ]
    )
    return json.dumps(body | damage).encode() if damage else json.dumps(body).encode()[:-7]


async def ask(client: httpx.AsyncClient, body: Body, stream: bool) -> tuple[str, str]:
    """The answer's text and its finish reason."""
    response = (await client.post(ROUTE, json=body | {"stream": stream})).raise_for_status()
    if not stream:
        [choice] = response.json()["choices"]
        return choice["message"]["content"], choice["finish_reason"]
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: "))
    if done != "[DONE]":
        raise httpx.HTTPError(done)
    choices = [json.loads(event)["choices"][0] for event in events]
    return "".join(choice["delta"]["content"] for choice in choices), choices[-1]["finish_reason"]


async def leave(client: httpx.AsyncClient, body: Body, stream: bool, seconds: float) -> None:
    """Ask for an answer as long as the context allows, and go away."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await ask(
                client, body | {"max_tokens": None, "stop": None, "ignore_eos": True, "response_format": None}, stream
            )


def _image(url: str) -> Body:
    return {"type": "image_url", "image_url": {"url": url}}
