"""Grammars in the sampler. `re` and transformers say what is right."""

import json
import re
import shutil
import sys
import threading
from dataclasses import replace

import pytest
import torch

from engine.local import Engine, EngineConfig, Options
from engine.prompt.grammar.rules import compile_rules, regex_rule
from engine.runtime import constraints
from engine.types import Sampling
from engine.vocabulary import Vocabulary
from tests.support import sampling
from tests.support.chats import CHATS
from tests.support.steering import wanting

CHAT = CHATS["text"]
PATTERN = r"[a-f]{6}-[é世]{2}-[0-9]{6}"


def grammar(pattern):
    return compile_rules(f"start: {regex_rule(pattern)}", "pattern")


def sampled(engine, seed, **options):
    return engine.request(CHAT, Options(max_tokens=40, temperature=1, seed=seed, **options))


def sample_once(folder, spec, grammars):
    logits = torch.arange(float(spec.text.vocab_size)).repeat(len(grammars), 1)
    return sampling.sample_once(folder, spec, {name: Sampling(9, grammar=g) for name, g in grammars.items()}, logits)


def test_a_batch_masks_only_its_constrained_rows(engine):
    [alone] = engine.generate([sampled(engine, 1)])
    first, free, last = engine.generate(
        [sampled(engine, 0, grammar=grammar(PATTERN)), sampled(engine, 1), sampled(engine, 2, grammar=grammar("x|y"))]
    )
    assert re.fullmatch(PATTERN, first.text)
    assert last.text in ("x", "y")
    assert (first.finish_reason, last.finish_reason) == ("stop", "stop")
    assert free.token_ids == alone.token_ids
    assert not engine.ranks.runners[0].constraints


@pytest.mark.parametrize("rules", [{"top_k": 2}, {"top_p": 0.01}, {"repetition_penalty": 50}, {}], ids=str)
def test_no_other_rule_lets_a_token_through(engine, rules):
    [mark], [letter] = engine.tokenizer.encode("<|box_start|>"), engine.tokenizer.encode("!")
    padding = engine.spec.text.vocab_size - 1
    bias = dict.fromkeys([mark, letter, padding, *engine.spec.eos_token_ids], 100)
    [answer] = engine.generate([sampled(engine, 0, grammar=grammar("[^!]{5}"), logit_bias=bias, **rules)])
    assert re.fullmatch("[^!]{5}", answer.text)
    assert answer.finish_reason == "stop"
    assert not {mark, padding} & set(answer.token_ids)


def test_log_probabilities_are_those_of_the_raw_logits(engine, reference):
    [answer] = engine.generate([sampled(engine, 0, grammar=grammar(PATTERN), logprobs=True)])
    expected = reference.logprobs(CHAT, answer.token_ids)
    for row, output in zip(expected, answer.outputs, strict=True):
        assert output.logprob == pytest.approx(float(row[output.token_id]), abs=1e-3)


@pytest.mark.parametrize("known", [3, 8, -1])  # 8 is inside a character, and -1 leaves only the end
def test_an_answer_goes_on_from_its_tokens(engine, known):
    request = sampled(engine, 0, grammar=grammar(PATTERN))
    [whole] = engine.generate([request])
    [rest] = engine.generate([replace(request, output_ids=tuple(whole.token_ids[:known]))])
    assert rest.token_ids == whole.token_ids[known:]


def test_preemption_changes_nothing(engine, make_engine):
    requests = [sampled(engine, seed, grammar=grammar("[a-f]{18}-[0-9]{18}")) for seed in range(2)]
    small = make_engine(max_batch_total_tokens=len(requests[0].token_ids) + 56)  # they share the prompt's pages
    assert [c.text for c in small.generate(requests)] == [c.text for c in engine.generate(requests)]
    assert small.scheduler.preemptions


def test_a_mask_reads_nothing_back_from_the_device():
    logits = torch.zeros(3, 12, device="meta")  # reading a meta tensor raises
    constraints.Masks([0, 2], [bytes(4), bytes(4)], {}, []).apply(logits)


def test_a_grammar_that_fails_midway_fails_its_request_alone(engine):
    dead_end = '%llguidance {"no_forcing": true}\nstart: "ab" never\nnever: never "c"'
    failed, broken, fine = engine.generate(
        [sampled(engine, 0, grammar=text) for text in (dead_end, "start: (", grammar(PATTERN))]
    )
    assert (failed.finish_reason, broken.finish_reason, fine.finish_reason) == ("error", "error", "stop")
    assert len(failed.token_ids) == 2
    assert "cannot be enforced" in failed.outputs[-1].text


def test_a_step_does_not_wait_for_a_stuck_grammar(tiny, spec, monkeypatch):
    freed, compile_ = threading.Event(), constraints._Matcher._compile

    def stuck_on_y(matcher):
        if matcher._grammar == grammar("y"):
            freed.wait(20)
        return compile_(matcher)

    monkeypatch.setattr(constraints._Matcher, "_compile", stuck_on_y)
    monkeypatch.setattr(constraints, "_PATIENCE_SECONDS", 0.5)
    result = sample_once(tiny, spec, {"stuck": grammar("y"), "fine": grammar("!")})
    freed.set()
    assert "too long" in result.problems["stuck"]
    assert result.token_ids["fine"] == [0]


def test_a_grammar_that_uses_up_its_cpu_time_is_ended(tiny, spec, monkeypatch):
    monkeypatch.setattr(constraints, "_CPU_SECONDS", 0.02)
    costly = "start: %json " + json.dumps({"properties": {f"key{i}": {} for i in range(1500)}})
    result = sample_once(tiny, spec, {"costly": costly, "fine": grammar("!")})
    assert "too long" in result.problems["costly"]
    assert result.token_ids["fine"] == [0]


def test_without_llguidance_only_a_grammar_is_refused(tiny, spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    result = sample_once(tiny, spec, {"constrained": 'start: "a"', "free": None})
    assert "llguidance" in result.problems["constrained"]
    assert result.token_ids["free"] == [spec.text.vocab_size - 1]


def test_the_vocabulary_is_the_tokenizers(tiny, reference):
    vocabulary = constraints._Tokens(Vocabulary.load(tiny), 1100, 0)
    tokens, special = vocabulary.tokens, vocabulary.special_token_ids
    text = "é世\x00 \x7f\xad<|video_pad|>"  # tokenizer.json lacks that token
    ids = reference.tokenizer.encode(text)
    assert b"".join(tokens[i] for i in ids) == text.encode()
    assert [i in special for i in ids[-2:]] == [False, True]
    assert set(tokens[len(reference.tokenizer) :]) == {b""}


@pytest.mark.parametrize("special", [False, True])
def test_tool_tags_that_are_tokens_count_as_text(tiny, tmp_path, special):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    tag_id = max(map(int, config["added_tokens_decoder"])) + 1
    config["added_tokens_decoder"][tag_id] = {"content": "<tool_call>", "special": special, "normalized": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    engine = Engine(EngineConfig(str(folder), dtype="float32", max_total_tokens=256))
    with wanting(engine, "<tool_call>a"):
        answer = engine.chat(CHAT, Options(max_tokens=20, grammar=grammar("<tool_call>a")))
    assert (answer.text, answer.token_ids[0]) == ("<tool_call>a", tag_id)
