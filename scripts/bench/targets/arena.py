"""Runs the sides of a comparison in turns. There is memory for one baseline and one running server at a time."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from deployments.cli.bench.load import make_prompts
from deployments.cli.bench.measure import RequestTimes
from engine.checkpoint.families import read_spec
from engine.checkpoint.spec import ModelSpec
from scripts.bench.targets.hardware import fastest_dtype
from scripts.bench.targets.ours import Ours, serve
from scripts.bench.targets.sides import Arrival, Remote, Side, Transformers

S = TypeVar("S", bound=Side)
Load = TypeVar("Load")
Outcome = TypeVar("Outcome")
Rounds = dict[str, list[list[RequestTimes]]]  # by side and round


@dataclass
class Arena:
    checkpoint: Path
    rows: list[str]
    repeats: int
    mixed_scale: float
    pause: bool
    peers: list[Remote]
    int8_peers: list[Remote]
    # Not seeded, since a peer may still have an earlier run's prompts in its cache.
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    _running: ExitStack = field(default_factory=ExitStack)
    _server: Ours | None = None
    _baseline: Transformers | None = None

    @cached_property
    def spec(self) -> ModelSpec:
        return read_spec(self.checkpoint)

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.checkpoint.glob("*.safetensors"))

    @property
    def full_size(self) -> bool:
        """In a model smaller than the 2B, fixed costs outweigh the weights, so targets based on those do not apply."""
        return self.weight_bytes > 4e9

    @cached_property
    def prefill_dtype(self) -> str:
        return fastest_dtype(self.spec.text, rows=64)

    def wants(self, *rows: str) -> bool:
        return any(row in self.rows for row in rows)

    def server(self, name: str = "ours", *flags: object) -> Ours:
        if self._server is None or self._server.name != name:
            self.stop_server()
            note(f"starting {name}")
            self._server = self._running.enter_context(serve(name, self.checkpoint, *flags))
        return self._server

    def stop_server(self) -> None:
        self._server = None
        self._running.close()

    def baseline(self, dtype: str | None = None) -> Transformers:
        self.give_way()
        dtype = dtype or self.prefill_dtype
        if self._baseline is None or self._baseline.dtype != dtype:
            self.drop_baseline()
            self._baseline = Transformers(self.checkpoint, dtype)
        return self._baseline

    def drop_baseline(self) -> None:
        self._baseline = None
        gc.collect()

    def give_way(self, to: Side | None = None, among: Sequence[Side] = ()) -> None:
        """Pause every server of ours but the one whose turn it is."""
        for side in (self._server, *among):
            if self.pause and isinstance(side, Ours) and side is not to:
                side.set_paused(True)
        if isinstance(to, Ours):
            to.set_paused(False)

    def requests(self, count: int, words: int, image_side: int | None, tokens: int) -> list[Arrival]:
        size = (image_side, image_side) if image_side else None
        return [Arrival(prompt, tokens) for prompt in make_prompts(count, words, size, self.rng)]

    def take_turns(
        self, sides: Sequence[S], new_load: Callable[[], Load], play: Callable[[S, Load], Outcome], images: bool = True
    ) -> dict[str, list[Outcome]]:
        """In each round every side gets the same new load. A small request before the first warms each side up."""
        outcomes: dict[str, list[Outcome]] = {side.name: [] for side in sides}
        for number in range(self.repeats):
            load = new_load()
            for side in sides:
                self.give_way(side, sides)
                if number == 0:
                    side.serve(self.requests(1, 1, 56 if images else None, 3))
                started = time.monotonic()
                outcomes[side.name].append(play(side, load))
                note(f"round {number + 1}, {side.name}: {time.monotonic() - started:.1f} s")
        return outcomes

    def rounds(self, sides: Sequence[Side], new_load: Callable[[], list[Arrival]], images: bool = True) -> Rounds:
        return self.take_turns(sides, new_load, lambda side, requests: side.serve(requests), images)


def note(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
