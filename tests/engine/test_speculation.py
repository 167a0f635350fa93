"""Drafts change no answer."""

import pytest

from engine.config import EngineConfig
from engine.local import Options
from engine.prompt.grammar.rules import compile_rules, regex_rule
from tests.support.agreement import assert_agrees, assert_nothing_is_held, assert_same, greedy, with_graphs
from tests.support.chats import A, user

# Random weights repeat themselves only if they have few tokens to choose from.
FEW = {"logit_bias": dict.fromkeys([64, 65], 100), "logprobs": True, "top_logprobs": 2, "max_tokens": 40}
CHAT = user(A, "abbabaaabbbab")
RULES = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.6, "presence_penalty": 0.2},
    {"temperature": 2, "seed": 1, "top_p": 0.95},
    {"temperature": 3, "seed": 2, "frequency_penalty": 0.4},
    {"temperature": 0, "max_tokens": 7},
]


@pytest.fixture(scope="module", params=[(1, (0,)), (1, (1, 2, 4)), (2, (4, 16))], ids=["eager", "recorded", "static"])
def speculating(request, make_engine):
    num_shard, graphs = request.param
    return with_graphs(make_engine(speculate=4, num_shard=num_shard, cuda_graphs=graphs), graphs)


@pytest.fixture(scope="module")
def engine(make_engine):
    """The baseline, which has neither drafts nor graphs."""
    return with_graphs(make_engine(cuda_graphs=(0,)), (0,))


def test_every_rule_of_sampling_in_one_batch(speculating, engine):
    requests = [engine.request(CHAT, Options(**FEW | rules)) for rules in RULES]
    for ours, plain in zip(speculating.generate(requests), engine.generate(requests), strict=True):
        assert_same(ours, plain)
    counts = speculating.scheduler.counts
    assert 10 < counts.accepted_tokens < counts.drafted_tokens - 10
    assert_nothing_is_held(speculating)


def test_a_stop_string_ends_an_answer_inside_a_draft(speculating, engine):
    text = engine.chat(CHAT, Options(temperature=0, **FEW)).text
    requests = [engine.request(CHAT, Options(temperature=0, stop=text[n : n + 9], **FEW)) for n in range(10, 18, 2)]
    for ours, plain in zip(speculating.generate(requests), engine.generate(requests), strict=True):
        assert_same(ours, plain)


def test_the_next_turn_reads_no_rejected_draft(speculating, reference):
    """The answer ends in a page's last slot. No step computes that token, so the page must not be cached."""
    counts, page = speculating.scheduler.counts, speculating.limits.page_size
    length = 40 + -(len(speculating.request(CHAT).token_ids) + 40) % page
    rejected = counts.drafted_tokens - counts.accepted_tokens
    first = speculating.chat(CHAT, Options(temperature=3, seed=9, **FEW | {"max_tokens": length}))
    assert counts.drafted_tokens - counts.accepted_tokens > rejected
    chat = [*CHAT, {"role": "assistant", "content": first.text}, *user("More.")]
    second = speculating.chat(chat, greedy(2))
    assert second.cached_tokens > first.prompt_tokens + 20
    assert_agrees(second, chat, reference)


def test_a_grammar_holds(speculating, engine):
    grammar = compile_rules(f"start: {regex_rule('(abba){3}c')}", "pattern")
    requests = [engine.request(CHAT, Options(temperature=0, **FEW, **rules)) for rules in ({}, {"grammar": grammar})]
    assert speculating.generate(requests)[1].text == "abbaabbaabbac"


def test_graphs_leave_room_for_drafts():
    assert EngineConfig("", device="cuda", max_batch_size=2, speculate=4).graph_sizes() == [1, 2, 4, 8, 10]
