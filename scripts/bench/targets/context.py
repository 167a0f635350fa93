"""The rows for how time and memory grow with a prompt ten times as long. Linux only."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from deployments.cli.bench.measure import RequestTimes
from scripts.bench.long_context import status_mib
from scripts.bench.targets.arena import Arena, note
from scripts.bench.targets.costs import prefill_flops
from scripts.bench.targets.memory import MIB, cache_bytes_per_token
from scripts.bench.targets.results import TargetRow
from scripts.bench.targets.speed import FIRST_TOKEN, LEVEL

SHORT, LONG = 1000, 10_000  # digits, each of which is a token
# Both prompts fill whole steps, so their activations are the same. Neither leaves pages or snapshots behind.
FLAGS = ("--max-batch-prefill-tokens", 512, "--prefix-caching", "false")


def context_rows(arena: Arena) -> Iterator[TargetRow]:
    arena.drop_baseline()
    ours = arena.server("ours, in steps of 512 tokens", *FLAGS)
    [shard] = ours.server.shards()

    def send(digits: int) -> tuple[RequestTimes, float]:
        """Also returns the shard's peak resident size during the request, in MiB."""
        Path(f"/proc/{shard.pid}/clear_refs").write_text("5")
        text = "".join(map(str, arena.rng.integers(10, size=digits)))
        [timing] = ours.send([([{"role": "user", "content": text}], 1, 0)])
        note(f"{timing.prompt_tokens} tokens: {FIRST_TOKEN.of([timing]):.1f} s")
        return timing, status_mib(shard.pid, "VmHWM")

    send(SHORT)  # the first time, memory is still being claimed
    shorts, longs = zip(*[(send(SHORT), send(LONG)) for _ in range(arena.repeats)], strict=True)
    (short, short_peak), (long, long_peak) = shorts[0], longs[0]  # later, the long prompt's pages are already resident
    few, many = short.prompt_tokens, long.prompt_tokens

    brief, slow = ([FIRST_TOKEN.of([timing]) for timing, _ in sent] for sent in (shorts, longs))
    needed = prefill_flops(arena.spec, many) / prefill_flops(arena.spec, few)
    yield TargetRow(
        "Time, a prompt ten times as long",
        median(slow) / median(brief),
        needed / LEVEL,
        f"{median(slow):.1f} s for {many:,} tokens against {median(brief):.2f} for {few:,}; "
        f"the arithmetic grows {needed:.2f} times",
        ceiling=True,
        samples={"short": brief, "long": slow},
    )
    added, cache = long_peak - short_peak, (many - few) * cache_bytes_per_token(arena) / MIB
    detail = f"the shard's peak grew by {added:,.0f} MiB, and the further tokens' keys and values take {cache:,.0f}"
    yield TargetRow(
        "Memory over the KV cache, a prompt ten times as long", added / cache, 1 / LEVEL, detail, ceiling=True
    )
