"""Budgets and efforts, on a model whose closing tag is several tokens and on one where it is a single token."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from engine.local import Chat, Format, Message, Options
from engine.runtime.penalties import Penalties
from engine.tokenizer import Tokenizer
from tests.support.api import local_api
from tests.support.checkpoints import edit_json, load, rewritten
from tests.support.http import client_of
from tests.support.steering import wanting
from tests.support.tgi import http

ASK = Chat([Message("user", ["abbabaaabbbab"])])
CHOICE = replace(ASK, format=Format("choice", ["yes", "no"]))
FEW = {"logit_bias": dict.fromkeys([64, 65], 100), "temperature": 2, "seed": 1, "max_tokens": 40}


@pytest.fixture(scope="module", params=["spelt", "one token"])
def folder(request, tiny, tmp_path_factory):
    out = rewritten(tiny, tmp_path_factory.mktemp("thinking") / "model")
    template = json.loads((out / "chat_template.json").read_text())["chat_template"]
    edit_json(out / "chat_template.json", chat_template=template.replace("assistant\\n'", "assistant\\n<think>\\n'"))
    if request.param == "one token":  # it takes the place of a token that these tests do not need
        for path in out.glob("*.json"):
            path.write_text(path.read_text().replace("<|vision_pad|>", "</think>"))
    assert len(Tokenizer(out).encode("</think>")) == (1 if request.param == "one token" else 8)
    return out


@pytest.fixture(scope="module")
def thinker(folder):
    return load(folder, cuda_graphs=(0,))


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_at_the_budget_the_thought_is_closed_and_the_answer_follows(thinker, budget):
    free = thinker.chat(ASK, Options(**FEW))
    with mock.patch.object(Penalties, "read_answer", autospec=True, side_effect=Penalties.read_answer) as waits:
        answer = thinker.chat(ASK, Options(thinking_token_budget=budget, **FEW)).answer
    tag = len(thinker.tokenizer.encode("</think>"))
    assert (answer.reasoning, len(answer.text)) == (free.text[:budget], 40 - budget - tag)
    assert (answer.finish.usage.reasoning_tokens, free.answer.finish.usage.reasoning_tokens) == (budget, 40)
    assert waits.call_count == tag


def test_tokens_that_a_repair_takes_back_leave_the_budget(thinker):
    loops = {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}, "repetition_retries": 8}
    tag = thinker.tokenizer.encode("</think>")
    few = {"allowed_token_ids": [64, 65, 66], "temperature": 20, "seed": 1, "max_tokens": 20 + len(tag)}
    done = thinker.chat(ASK, Options(thinking_token_budget=20, **loops, **few))
    assert done.answer.finish.retries > 0
    assert (done.text[20:], done.answer.finish.usage.reasoning_tokens) == ("</think>", 20)


def test_a_thought_that_ends_by_itself_is_not_closed_again(thinker):
    letters = [token for letter in "abc</think>answer" for token in thinker.tokenizer.encode(letter)]
    with wanting(thinker, "abc</think>answer"):
        requests = [thinker.request(ASK, Options(thinking_token_budget=budget)) for budget in range(3, 14)]
        assert {each.text for each in thinker.generate(requests)} == {"abc</think>answer"}
    spelt_out = replace(thinker.request(ASK, Options(thinking_token_budget=17, **FEW)), output_ids=tuple(letters))
    assert set(thinker.generate([spelt_out])[0].text) == {"a", "b"}


def test_a_budget_asks_for_thinking_before_a_format_and_cuts_no_character(thinker):
    with wanting(thinker, "a東京 and so on"):
        answers = [thinker.chat(CHOICE, Options(thinking_token_budget=budget)).answer for budget in (None, 1, 2, 4)]
    assert [each.reasoning for each in answers] == ["", "a", "a東", "a東"]
    assert all(each.text in ("yes", "no") and each.finish.reason == "stop" for each in answers)


def test_drafts_preemption_and_resuming_change_nothing(thinker, folder):
    cases = [(ASK, budget) for budget in range(12, 18)] + [(CHOICE, 20)]
    requests = [thinker.request(chat, Options(thinking_token_budget=budget, **FEW)) for chat, budget in cases]
    wholes = [each.token_ids for each in thinker.generate(requests)]
    crowded = load(folder, speculate=4, cuda_graphs=(0,), max_total_tokens=160, max_batch_total_tokens=320)
    assert [each.token_ids for each in crowded.generate(requests)] == wholes
    assert min(crowded.scheduler.counts.accepted_tokens, crowded.scheduler.counts.preemptions) > 0
    for request, whole in ((requests[5], wholes[5]), (requests[6], wholes[6])):
        resumed = [replace(request, id=str(n), output_ids=tuple(whole[:n])) for n in range(15, min(30, len(whole)))]
        for each, rest in zip(resumed, thinker.generate(resumed), strict=True):
            assert [*each.output_ids, *rest.token_ids] == whole


def test_a_tag_that_follows_a_rejected_draft_is_written_again(folder):
    speculating = load(folder, speculate=4, cuda_graphs=(0,))
    with wanting(speculating, "abaaaa"):  # after the first `a`, the prompt suggests `bb`
        assert speculating.chat(ASK, Options(thinking_token_budget=3)).text.startswith("aba</think>")
    assert speculating.scheduler.counts.drafted_tokens > speculating.scheduler.counts.accepted_tokens


def test_the_fields_of_a_request(thinker):
    with local_api(thinker) as api:
        client, chat = client_of(api), {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
        for fields, budget in [
            ({}, None),
            ({"reasoning_effort": "low"}, 1024),
            ({"reasoning_effort": "high"}, None),
            ({"reasoning_effort": "low", "thinking_token_budget": -1}, None),
            ({"reasoning_effort": "low", "enable_thinking": False}, None),
            ({"reasoning": {"effort": "medium"}}, 8192),
            ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ]:
            client.chat.completions.create(**chat, max_tokens=1, extra_body=fields)
            assert api.last_request.sampling.thinking_budget == budget
        with wanting(thinker, "abcdefghijklmnopqrstuvwxyz"):
            reply = client.chat.completions.create(**chat, extra_body={"thinking_token_budget": 3})
            assert (reply.choices[0].message.reasoning, reply.usage.completion_tokens_details.reasoning_tokens) == (
                "abc",
                3,
            )
            for prompt, text in (("<think>", "abc</think>"), ("<think></think>", "abcd")):
                reply = http.post(f"{api.url}/v1/completions", json={"prompt": prompt, "thinking_token_budget": 3})
                assert reply.json()["choices"][0]["text"].startswith(text)


def test_a_model_that_does_not_think_answers_as_ever(engine):
    plain = engine.chat(ASK, Options(**FEW))
    asked = engine.chat(replace(ASK, reasoning_effort="low"), Options(thinking_token_budget=2, **FEW))
    assert (asked.prompt_tokens, asked.token_ids) == (plain.prompt_tokens, plain.token_ids)
