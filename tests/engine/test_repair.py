"""Ending and repairing loops in the engine. Random weights soon write a token three times in a row."""

import re
from dataclasses import replace
from itertools import product

import pytest

from engine.errors import RequestError
from engine.local import Options
from engine.output.repair import Repair, warmer
from engine.prompt.grammar.rules import compile_rules, regex_rule
from engine.types import Sampling
from tests.support.agreement import TOLERANCE, assert_nothing_is_held, assert_same, gaps
from tests.support.chats import A, user
from tests.support.steering import wanting

CHAT = user(A, "abbabaaabbbab")
THRICE = {"max_pattern_size": 4, "min_count": 3}
ASCII = {"allowed_token_ids": list(range(94)), "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
LOOPING = ASCII | {"temperature": 0, "seed": 0, "frequency_penalty": 1, "repetition_detection": THRICE}


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "xyababab", "repetition"),
        ({"max_tokens": 8}, "xyababab", "length"),
        ({"stop": "ababab"}, "xy", "stop"),
        ({"stop": "bababc"}, "xyababab", "repetition"),  # the text that was held back is not lost
        ({"min_tokens": 9}, "xyabababa", "repetition"),
        ({"min_tokens": 11}, "xyababababz", "stop"),
        ({"repetition_detection": None}, "xyababababz", "stop"),
    ],
)
def test_stops_are_checked_in_vllms_order(engine, options, text, reason):
    with wanting(engine, "xyababababz"):  # the prompt's own repeats do not count
        done = engine.chat(user("xy" * 9), Options(**{"repetition_detection": THRICE} | options))
    assert (done.text, done.finish_reason, done.answer.finish.reason) == (text, reason, reason)


def test_another_replica_ends_the_loop_at_the_same_token(engine):
    [whole] = engine.generate([request := engine.request(CHAT, Options(**LOOPING))])
    assert whole.finish_reason == "repetition"
    resumed = [replace(request, id=str(n), output_ids=tuple(whole.token_ids[:n])) for n in range(len(whole.outputs))]
    for n, rest in enumerate(engine.generate(resumed)):
        assert (rest.token_ids, rest.outputs[-1].loop) == (whole.token_ids[n:], whole.outputs[-1].loop)


def test_a_repaired_answer_keeps_the_text_before_the_loop_and_nothing_of_the_loop(engine, reference):
    options = Options(**LOOPING, cache_salt="fresh", prompt_logprobs=1)
    repaired = engine.chat(CHAT, replace(options, repetition_retries=8))
    looped, finish = engine.chat(CHAT, options), repaired.answer.finish
    start = looped.outputs[-1].loop[0]
    assert start > 0
    assert repaired.outputs[-1].discarded[0] == len(looped.outputs) - start
    assert repaired.text.startswith(looped.text[:start])
    assert not re.search(r"(.{1,4})\1\1", repaired.text[:-1])
    assert (finish.reason, finish.usage.output_tokens, len(repaired.text)) == ("length", 40, 40)
    assert max(gaps(repaired, reference.logprobs(CHAT, repaired.token_ids))) < TOLERANCE
    assert repaired.outputs[-1].readout == looped.outputs[-1].readout is not None
    assert_nothing_is_held(engine)


def test_drafts_and_preemption_change_no_repair_and_a_seed_does(engine, make_engine):
    tight = make_engine(speculate=4, max_batch_total_tokens=192, max_batch_prefill_tokens=50)
    mild = LOOPING | {"frequency_penalty": 0.1, "repetition_detection": THRICE | {"min_count": 9}}
    each = [Options(**mild | {"seed": seed}, repetition_retries=4) for seed in range(6)]
    requests = [engine.request(CHAT, options) for options in each]
    plain = engine.generate(requests)
    for ours, theirs in zip(tight.generate(requests), plain, strict=True):
        assert_same(ours, theirs)
    assert tight.scheduler.preemptions > 0 < tight.scheduler.counts.accepted_tokens
    assert len({done.text for done in plain}) == 6
    assert all(done.answer.finish.retries for done in plain)
    assert_nothing_is_held(tight)


def test_a_loop_that_survives_every_retry_is_returned_as_one(engine):
    """It begins at the first token, so each retry finds the prompt in the cache. The caller's prompt was not there."""
    with wanting(engine, "é" * 9):
        done = engine.chat(CHAT, Options(repetition_detection=THRICE, repetition_retries=2, cache_salt="new"))
    finish = done.answer.finish
    assert (done.text, finish.reason, finish.retries, finish.discarded_tokens) == ("ééé", "repetition", 2, 12)
    assert (finish.usage.output_tokens, finish.usage.cached_tokens) == (6, 0)


@pytest.mark.parametrize(
    ("first", "second", "options", "text"),
    [
        ("xéaéaéa", "xéz", {}, "xéz"),
        ("xĩéééé", "xĩz", {}, "xĩz"),  # ĩ and é end in the same byte, so the loop begins inside ĩ
        ("xyaaa", "xyz!", {"stop": "yz"}, "x"),  # the stop string lies across the cut
        ("xyaaa", "xyz!", {"stop": "y!"}, "xyz!"),
        ("xyaaa", "xyaz", {"grammar": compile_rules(f"start: {regex_rule('xya*z')}", "pattern")}, "xyaz"),
    ],
)
def test_characters_stop_strings_and_grammars_go_on_across_the_cut(engine, first, second, options, text):
    repair = Repair(engine.request(user("Hi"), Options(repetition_detection=THRICE, repetition_retries=1, **options)))
    for script in (first, second):
        once = replace(repair.attempt, sampling=replace(repair.attempt.sampling, repetition_retries=0))
        with wanting(engine, script):
            repair.record(engine.generate([once])[0].outputs)
    assert repair.attempt is None
    assert ("".join(output.text for output in repair.outputs), repair.outputs[-1].finish_reason) == (text, "stop")


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_every_way_to_be_greedy_is_warmed_alike(greedy):
    retries = [warmer(Sampling(9, **{"temperature": 0.8} | greedy), retry) for retry in (1, 2, 8)]
    assert [each.temperature for each in retries] == [0.3, 0.6, 1]
    assert all(each.top_k == 0 and each.top_p >= 0.95 and each.min_p <= 0.05 for each in retries)
    assert len({0, *(each.seed for each in retries)}) == 4


def test_a_warm_request_gets_no_colder():
    for temperature, retry in product([0.7, 1, 2], [1, 8]):
        assert warmer(Sampling(9, temperature), retry).temperature > temperature


@pytest.mark.parametrize("detection", ["on", {"max_pattern": 4}, {"max_pattern_size": "4", "min_count": 2}])
def test_a_malformed_rule_is_refused(engine, detection):
    with pytest.raises(RequestError, match='must be "auto", or have the integers'):
        engine.request(CHAT, Options(repetition_detection=detection))


def test_a_stream_cannot_be_repaired(engine):
    with pytest.raises(RequestError, match="cannot go with stream"):
        engine.stream(CHAT, Options(repetition_retries=1))
