"""The row for requests of mixed sizes that arrive over time."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from deployments.cli.bench.load import make_prompts
from deployments.cli.bench.measure import rate_while_all_decode
from scripts.bench.targets.arena import Arena
from scripts.bench.targets.results import TargetRow
from scripts.bench.targets.sides import Arrival
from scripts.bench.targets.speed import THROUGHPUT

COUNT = 32
GAP_STEPS = 2  # the mean time between arrivals, in the baseline's decode steps, so that neither side runs out of work


def mixed_rows(arena: Arena) -> Iterator[TargetRow]:
    ours, baseline = arena.server(), arena.baseline()
    step = 1 / max(rate_while_all_decode(baseline.serve(arena.requests(1, 1, None, 5))) for _ in range(2))
    gap = GAP_STEPS * step * arena.mixed_scale
    rounds = arena.rounds([ours, baseline], lambda: traffic(arena.mixed_scale, gap, arena.rng))
    row = THROUGHPUT.row(f"{COUNT} mixed requests over time", 3, rounds, baseline.name)
    ours_took, theirs_took = (median(fmean(t.ended - t.sent for t in run) for run in runs) for runs in rounds.values())
    waits = f"a request took {ours_took:.1f} against {theirs_took:.1f} s on average"
    yield replace(row, detail=f"{row.detail}; {waits}; scale {arena.mixed_scale:g}, {gap:.2f} s between arrivals")


def traffic(scale: float, gap: float, rng: np.random.Generator) -> list[Arrival]:
    """Sizes and arrivals are the same every time, and only the words and pictures come from `rng`."""
    shapes, requests, at = np.random.default_rng(0), [], 0.0

    def between(least: float, most: float) -> int:
        return max(1, round(least * (most / least) ** shapes.random()))

    for index in range(COUNT):
        words, tokens = between(4 * scale, 48 * scale), between(4 * scale, 32 * scale)
        width, height = (28 * max(2, between(2 * scale**0.5, 7 * scale**0.5)) for _ in range(2))
        [prompt] = make_prompts(1, words, (width, height) if index % 2 else None, rng)
        requests.append(Arrival(prompt, tokens, at))
        at += shapes.exponential(gap)
    return requests
