"""The rows that come from one request and from eight at once: first token, decoding, whole requests, and peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from deployments.cli.bench.measure import RequestTimes, rate_while_all_decode, summarize
from scripts.bench.targets.arena import Arena, Rounds
from scripts.bench.targets.costs import decoder_parameters
from scripts.bench.targets.hardware import fastest_dtype, read_bandwidth
from scripts.bench.targets.memory import peak_memory
from scripts.bench.targets.results import TargetRow, compared
from scripts.bench.targets.sides import Remote, Side

WORDS, TOKENS = 16, 64
LEVEL = 0.95  # a ratio this close to 1 is level with a peer, given the noise


@dataclass(frozen=True)
class Quantity:
    unit: str
    of: Callable[[list[RequestTimes]], float]

    def samples(self, rounds: Rounds, name: str) -> list[float]:
        return [self.of(timings) for timings in rounds[name]]

    def row(self, work: str, target: float, rounds: Rounds, other: str) -> TargetRow:
        """Ours is the first side of the rounds."""
        ours = next(iter(rounds))
        return compared(work, target, self.unit, self.samples(rounds, ours), other, self.samples(rounds, other))


FIRST_TOKEN = Quantity("s", lambda timings: timings[0].first_token - timings[0].sent)
WHOLE = Quantity("s", lambda timings: timings[0].ended - timings[0].sent)
DECODING = Quantity("tokens/s", rate_while_all_decode)
THROUGHPUT = Quantity("tokens/s", lambda timings: summarize(timings).tokens_per_second)


def default_rows(arena: Arena) -> Iterator[TargetRow]:
    """A peer and the baseline take their turns in the same rounds, and the memory is read after them."""
    bandwidth = read_bandwidth() if arena.wants("one") else 0
    ours, peers = arena.server(), arena.peers if arena.wants("peers") else []
    decoding = {}
    hybrid = arena.spec.text.linear_attention is not None  # such models have higher targets

    def sides(row: str) -> list[Side]:
        return [ours, *([arena.baseline()] if arena.wants(row) else []), *peers]

    if arena.wants("one", "memory") or peers:
        alone = arena.rounds(sides("one"), lambda: arena.requests(1, WORDS, 448, TOKENS))
        if arena.wants("one"):
            name = arena.baseline().name
            yield FIRST_TOKEN.row("First token, one new image", 1.3, alone, name)
            yield WHOLE.row("Whole request", 1.5, alone, name)
            decoding[1] = DECODING.row("Decode, one request", 2, alone, name)
        yield from _peers_alone(alone, peers, 1 if hybrid else LEVEL)
    if arena.wants("eight", "memory") or peers:
        together = arena.rounds(sides("eight"), lambda: arena.requests(8, WORDS, 224, TOKENS))
        if arena.wants("eight"):
            name = arena.baseline().name
            yield THROUGHPUT.row("Eight whole requests at once", 1.5, together, name)
            decoding[8] = DECODING.row("Decode, eight requests", 3 if hybrid else 2.5, together, name)
        yield from _peers_together(together, peers)
    if arena.wants("memory"):
        yield peak_memory(arena, ours)
    for count, row in decoding.items():
        yield _against_best_dtype(arena, count, row)
    if arena.wants("one"):
        arena.drop_baseline()
        arena.give_way()
        yield _bandwidth_share(arena, DECODING.samples(alone, ours.name), max(bandwidth, read_bandwidth()))


def int8_rows(arena: Arena) -> Iterator[TargetRow]:
    ours, peers = arena.server("ours, int8", "--quantize", "int8"), arena.int8_peers
    baseline = arena.baseline()
    first = arena.rounds([ours, baseline], lambda: arena.requests(1, WORDS, 448, 1))
    yield FIRST_TOKEN.row("First token, one new image, int8", 2.5, first, baseline.name)
    if peers:
        yield from _peers_alone(arena.rounds([ours, *peers], lambda: arena.requests(1, WORDS, 448, TOKENS)), peers)
        yield from _peers_together(arena.rounds([ours, *peers], lambda: arena.requests(8, WORDS, 224, TOKENS)), peers)


def _peers_alone(rounds: Rounds, peers: list[Remote], decoding: float = LEVEL) -> Iterator[TargetRow]:
    for peer in peers:
        row = FIRST_TOKEN.row(f"{peer.name}: first token", 1, rounds, peer.name)
        ours, theirs = (rounds[name][0][0].prompt_tokens for name in (next(iter(rounds)), peer.name))
        yield replace(row, detail=f"{row.detail}; {ours} and {theirs} prompt tokens")
        yield DECODING.row(f"{peer.name}: decode, one request", decoding, rounds, peer.name)


def _peers_together(rounds: Rounds, peers: list[Remote]) -> Iterator[TargetRow]:
    for peer in peers:
        yield THROUGHPUT.row(f"{peer.name}: throughput at eight", 1, rounds, peer.name)
        yield DECODING.row(f"{peer.name}: decode, eight requests", 1, rounds, peer.name)


def _against_best_dtype(arena: Arena, count: int, row: TargetRow) -> TargetRow:
    """A dtype may decode fastest and yet take minutes over an image. Then both sides also get a one-word prompt."""
    arena.give_way()
    dtype = fastest_dtype(arena.spec.text, rows=count)
    if dtype == arena.prefill_dtype:
        return row
    ours, baseline = arena.server(), arena.baseline(dtype)
    rounds = arena.rounds([ours, baseline], partial(arena.requests, count, 1, None, TOKENS // 2), images=False)
    _, theirs_before = row.samples.values()
    if median(DECODING.samples(rounds, baseline.name)) <= median(theirs_before):
        return row
    assert row.target
    again = DECODING.row(row.work, row.target, rounds, baseline.name)
    return replace(again, detail=f"{again.detail} after a one-word prompt; with the image, {row.detail}")


def _bandwidth_share(arena: Arena, rates: list[float], bandwidth: float) -> TargetRow:
    text = arena.spec.text
    token_bytes = 2 * (decoder_parameters(arena.spec) + text.vocab_size * text.hidden_size)
    used = token_bytes * median(rates)
    detail = f"{used / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s, at {token_bytes / 1e9:.2f} GB a token"
    target = 0.8 if arena.full_size else None
    return TargetRow(
        "Decode, share of memory bandwidth", used / bandwidth, target, detail, "%", samples={"ours": rates}
    )
