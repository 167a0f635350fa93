"""The ban on repeated n-grams. transformers' processor, given the answer alone, says what is right."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoRepeatNGramLogitsProcessor

from engine.local import Options
from engine.prompt.grammar.rules import compile_rules
from engine.runtime.penalties import PenalizedRow, Penalties
from engine.types import Limits, Sampling
from tests.support.chats import CHATS

TOKENS = st.lists(st.integers(0, 2), max_size=12)


@given(st.lists(st.tuples(TOKENS.filter(bool), TOKENS, st.integers(0, 4)), min_size=1, max_size=4))
def test_the_banned_tokens_are_those_of_transformers(sequences):
    penalties, rows = Penalties(Limits(23, 24, 24, 4, 1, 16), torch.device("cpu")), []
    for row, (prompt, answer, size) in enumerate(sequences):
        penalties.write(3 - row, 0, prompt + answer)
        rows.append(
            PenalizedRow(row, 3 - row, len(prompt), len(prompt + answer), Sampling(9, no_repeat_ngram_size=size))
        )
    logits = torch.ones(len(rows), 3)
    penalties.apply(logits, rows)
    for ours, (_, answer, size) in zip(logits, sequences, strict=True):
        theirs = torch.ones(1, 3)
        if size and answer:
            theirs = NoRepeatNGramLogitsProcessor(size)(torch.tensor([answer]), theirs)
        assert ours.where(ours > -5000, -torch.inf).tolist() == theirs[0].tolist()


@pytest.mark.parametrize("config", [{}, {"speculate": 3}, {"max_batch_total_tokens": 128}], ids=str)
def test_a_loop_is_broken_as_in_transformers(make_engine, reference, config):
    engine, chat, bias = make_engine(**config), CHATS["text"], {64: 30.0, 65: 29.0}
    options = Options(max_tokens=24, temperature=0, ignore_eos=True, logit_bias=bias, no_repeat_ngram_size=3)
    first, second = engine.generate([engine.request(chat, options) for _ in range(2)])
    assert first.token_ids == second.token_ids
    scores = reference.logprobs(chat, first.token_ids).clone()
    scores[:, list(bias)] += torch.tensor(list(bias.values()))
    assert scores.argmax(dim=1).tolist() != first.token_ids
    for step, token_id in enumerate(first.token_ids):
        allowed = NoRepeatNGramLogitsProcessor(3)(torch.tensor([first.token_ids[:step]]), scores[step : step + 1])
        assert allowed.argmax() == token_id


def test_a_grammar_that_forces_a_repeat_wins(engine):
    options = Options(max_tokens=9, no_repeat_ngram_size=2, grammar=compile_rules('start: "aaaaa"', "here"))
    assert engine.chat(CHATS["text"], options).text == "aaaaa"
