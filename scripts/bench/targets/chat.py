"""The row for a chat with one new screenshot a turn, with the caches on and off."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from deployments.cli.bench.load import make_prompts
from deployments.cli.bench.measure import RequestTimes
from scripts.bench.targets.arena import Arena
from scripts.bench.targets.ours import Ours, serve
from scripts.bench.targets.results import TargetRow
from scripts.bench.targets.speed import FIRST_TOKEN

TURNS = 5
SCREEN = (448, 252)
CACHES_OFF = ("--prefix-caching", "false", "--max-cached-image-tokens", 0, "--max-cached-pixel-bytes", 0)

Messages = list[dict[str, Any]]


def chat_rows(arena: Arena) -> Iterator[TargetRow]:
    arena.drop_baseline()
    cached = arena.server()
    arena.give_way()

    def play(side: Ours, turns: list[Messages]) -> list[RequestTimes]:
        # Without caches, the earlier turns leave nothing behind.
        return [side.send([(messages, 1, 0)]) for messages in (turns if side is cached else turns[-1:])][-1]

    with serve("caches off", arena.checkpoint, *CACHES_OFF) as uncached:
        rounds = arena.take_turns([cached, uncached], lambda: conversation(arena.rng), play)
    row = FIRST_TOKEN.row("Fifth turn of a screenshot chat", 4, rounds, uncached.name)
    [last] = rounds[cached.name][-1]
    yield replace(row, detail=f"{row.detail}; {last.cached_tokens or 0} of {last.prompt_tokens} tokens cached")


def conversation(rng: np.random.Generator) -> list[Messages]:
    """The messages of each turn. The replies in them are written here, so that both sides get the same prompts."""
    prompts = make_prompts(TURNS, 8, SCREEN, rng)
    turns = [prompts[0].messages()]
    for prompt in prompts[1:]:
        reply = {"role": "assistant", "content": f"click({rng.integers(100, 999)}, {rng.integers(100, 999)})"}
        turns.append([*turns[-1], reply, prompt.messages()[-1]])
    return turns
