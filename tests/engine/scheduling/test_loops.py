"""The loop detector, against the rule's definition applied after every token."""

import random
from unittest import mock

import pytest

from engine.prompt.repetition import AUTO, loop_rule
from engine.scheduling.loops import LoopDetector
from engine.types import Loop, LoopRule
from scripts.bench.repetitive_text import NOTATIONS, table


def first_loop(tokens, rule, resumed=0, min_tokens=0):
    detector = LoopDetector(rule, tokens[:resumed], min_tokens)
    loops = ((length, detector.push(token)) for length, token in enumerate(tokens[resumed:], resumed + 1))
    return next(((length, loop) for length, loop in loops if loop), None)


def by_definition(tokens, rule, resumed, min_tokens):
    for end in range(max(resumed + 1, min_tokens), len(tokens) + 1):
        for period in range(rule.min_period, rule.max_period + 1):
            starts = range(end - max(rule.min_count * period, rule.min_length) + 1)
            for start in (s for s in starts if tokens[s : end - period] == tokens[s + period : end]):
                return end, Loop(start, period)
    return None


def test_it_agrees_with_the_definition(monkeypatch):
    monkeypatch.setattr("engine.scheduling.loops._FIRST_BLOCK", 2)
    rng, found = random.Random(0), 0
    for _ in range(1000):
        runs = (rng.choices(range(3), k=rng.randint(1, 7)) * rng.randint(1, 5) for _ in range(4))
        tokens, shortest = [token for run in runs for token in run], rng.randint(1, 5)
        rule = LoopRule(shortest, shortest + rng.randrange(6), rng.randint(2, 5), rng.choice([0, 0, 11]))
        case = tokens, rule, rng.choice([0, rng.randrange(40)]), rng.choice([0, rng.randrange(40)])
        expected = by_definition(*case)
        assert first_loop(*case) == expected, case
        found += expected is not None
    assert 300 < found < 700


@pytest.mark.parametrize(
    ("given", "length"),
    [
        ({"max_pattern_size": 3, "min_count": 2}, 7),
        ({"max_pattern_size": 3, "min_count": 3}, 10),
        ({"max_pattern_size": 2, "min_count": 2}, None),
        ({"max_pattern_size": 9, "min_pattern_size": 4, "min_count": 2}, 13),  # two copies make a pattern of 6
    ],
)
def test_vllms_fields(given, length):
    found = first_loop([9, *[1, 2, 3] * 5], loop_rule(given, None))
    assert (found and found[0]) == length


@pytest.mark.parametrize(("period", "length"), [(1, 400), (2, 400), (7, 400), (64, 400), (100, 600), (1024, 6144)])
def test_auto_ends_a_loop_and_finds_its_start(period, length):
    tokens = [*range(5000, 5123), *(i % period for i in range(7000))]
    assert first_loop(tokens, AUTO) == (123 + length, Loop(123, period))


@pytest.mark.parametrize("write", NOTATIONS.values(), ids=NOTATIONS)
def test_auto_spares_a_table_of_equal_cells_even_with_a_token_for_each_byte(write):
    assert first_loop(list(write(table(40, 31, "0", labels=True)).encode()), AUTO) is None
    assert first_loop(list(write(table(100, 4, "0", labels=False)).encode()), AUTO)


def test_a_huge_pattern_size_takes_few_comparisons():
    tokens = random.Random(0).choices(range(1000), k=2048)
    with mock.patch.object(LoopDetector, "_start", autospec=True, side_effect=LoopDetector._start) as compare:
        assert first_loop(tokens, LoopRule(8, 10**30, 2)) is None
    assert 2048 < compare.call_count < 6 * 2048  # trying every period after every token takes 500 times 2048
