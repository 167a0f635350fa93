"""`allowed_token_ids`, `bad_words` and `min_tokens`, against transformers' logits processors."""

from dataclasses import replace

import pytest
import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    NoBadWordsLogitsProcessor,
    PrefixConstrainedLogitsProcessor,
)

from engine.errors import RequestError
from engine.local import Chat, Format, Message, Options
from tests.support.chats import user
from tests.support.steering import wanting

CHAT = user("abcabbcaacb")
LETTERS, STOP = [64, 65, 66], 67  # a, b, c and d
WORDS = ["aa", "bb", "cc", "abab", "cbc", "caca"]
RULES = {
    "max_tokens": 40,
    "allowed_token_ids": [*LETTERS, STOP],
    "bad_words": WORDS,
    "stop_token_ids": [STOP],
    "min_tokens": 30,
    "logit_bias": {STOP: 100},
}


def test_each_token_is_the_likeliest_that_transformers_processors_leave(engine, reference):
    plain, ours = engine.generate(
        [engine.request(CHAT, Options(temperature=0, **r)) for r in ({"max_tokens": 9}, RULES)]
    )
    assert plain.token_ids == engine.chat(CHAT, Options(temperature=0, max_tokens=9)).token_ids
    assert (len(ours.token_ids), ours.token_ids[-1], len(ours.text), ours.finish_reason) == (31, STOP, 30, "stop")
    processors = [
        PrefixConstrainedLogitsProcessor(lambda *_: RULES["allowed_token_ids"], 1),
        NoBadWordsLogitsProcessor([engine.tokenizer.encode(word) for word in WORDS]),
        MinNewTokensLengthLogitsProcessor(1, 30, STOP),
    ]
    for n, row in enumerate(reference.logprobs(CHAT, ours.token_ids)):
        scores = row[None].clone()
        scores[0, STOP] += 100
        for processor in processors:
            scores = processor(torch.tensor([[0, *ours.token_ids[:n]]]), scores)
        assert int(scores.argmax()) == ours.token_ids[n]


def test_drafts_and_resuming_change_nothing(engine, make_engine):
    speculating = make_engine(speculate=3, cuda_graphs=(0,))
    variants = [{"seed": 1}, {"seed": 2, "bad_words": ["aa", "bb"], "min_p": 0.3}]
    requests = [engine.request(CHAT, Options(temperature=4, **RULES | each)) for each in variants]
    wholes = [engine.generate([request])[0].token_ids for request in requests]
    assert [each.token_ids for each in speculating.generate(requests)] == wholes
    assert 0 < speculating.scheduler.counts.accepted_tokens < speculating.scheduler.counts.drafted_tokens
    resumed = [replace(requests[0], id=str(n), output_ids=tuple(wholes[0][:n])) for n in range(1, 31, 2)]
    for request, rest in zip(resumed, engine.generate(resumed), strict=True):
        assert [*request.output_ids, *rest.token_ids] == wholes[0]


def test_a_bad_word_that_begins_in_the_prompt_does_not_count(engine):
    with wanting(engine, "bab"):
        chat = Chat([Message("user", ["ca"])], form="raw")
        options = Options(max_tokens=3, temperature=0, bad_words=["ab"], allowed_token_ids=[64, 65])
        assert engine.chat(chat, options).text == "baa"


@pytest.mark.parametrize(
    ("min_tokens", "include", "text"),
    [(0, False, "x"), (2, True, "xab"), (3, False, "xaby"), (5, True, "xabyab"), (6, False, "xabyabz")],
)
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(engine, min_tokens, include, text):
    with wanting(engine, "xabyabz"):
        options = Options(stop="ab", min_tokens=min_tokens, include_stop_str_in_output=include)
        assert engine.chat(CHAT, options).text == text


def test_a_dead_end_fails_only_its_own_request(engine):
    choice = Chat([Message("user", ["Hi"])], format=Format("choice", ["ab"]))
    stuck = [
        engine.request(CHAT, Options(allowed_token_ids=[64], bad_words=["aaa"])),
        engine.request(choice, Options(min_tokens=3)),
        engine.request(choice, Options(allowed_token_ids=[64])),
    ]
    *failed, other = engine.generate([*stuck, engine.request(CHAT, Options(max_tokens=5, ignore_eos=True))])
    assert [(len(each.token_ids), each.finish_reason) for each in failed] == [(2, "error"), (2, "error"), (1, "error")]
    assert all(each.outputs[-1].text.startswith("No token is left") for each in failed)
    assert other.finish_reason == "length"
    with pytest.raises(RequestError, match="No token is left"):
        engine.request(CHAT, Options(allowed_token_ids=[64, 65], bad_words=["a"], stop_token_ids=[65], min_tokens=1))
