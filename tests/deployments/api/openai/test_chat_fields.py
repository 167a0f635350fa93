"""The fields of a chat request that shape its prompt and its choices."""

import gc
import json

import httpx
import pytest

from deployments.api.openai.fields.content import ImagePart, TextPart
from deployments.telemetry import requests
from deployments.telemetry.metrics import Tally
from deployments.telemetry.record import Stage
from engine.media.source import MediaSource
from tests.support.api import LocalModel, local_api
from tests.support.chats import A, data_url, image_part, png
from tests.support.http import wait_for
from tests.support.steering import wanting
from tests.support.tgi import events_of, http

HI = [{"role": "user", "content": "Hi"}]
BEGUN = [*HI, {"role": "assistant", "content": "Well, "}]


def post(api, **fields):
    return http.post(f"{api.url}/v1/chat/completions", json={"messages": HI, "max_tokens": 6} | fields)


def texts(response):
    return [choice["message"]["content"] for choice in response.raise_for_status().json()["choices"]]


def test_several_choices_whole_and_streamed(api):
    fields = {"temperature": 1, "seed": 5, "ignore_eos": True, "max_completion_tokens": 8}
    alone, whole = post(api, **fields), post(api, n=3, **fields)
    assert len(set(texts(whole))) == 3
    assert texts(whole)[:1] == texts(alone)
    prompt = alone.json()["usage"]["prompt_tokens"]
    assert whole.json()["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": 24,
        "total_tokens": prompt + 24,
        "prompt_tokens_details": {"cached_tokens": (prompt - 1) // 16 * 16},
    }

    *chunks, last = events_of(post(api, n=3, stream=True, stream_options={"include_usage": True}, **fields))
    assert last["usage"] == whole.json()["usage"]
    for index, text in enumerate(texts(whole)):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert "".join(choice["delta"]["content"] for choice in own) == text
        assert (own[0]["delta"]["role"], own[-1]["finish_reason"]) == ("assistant", "length")
    api.assert_nothing_is_held()


CONTINUED, NEW_TURN = {"continue_final_message": True}, {"add_generation_prompt": True}


@pytest.mark.parametrize(
    ("fields", "as_in_transformers"),
    [
        ({}, CONTINUED),
        (CONTINUED | {"add_generation_prompt": False}, CONTINUED),
        (NEW_TURN, NEW_TURN),
        ({"continue_final_message": False}, NEW_TURN),
        ({"response_format": {"type": "json_object"}}, NEW_TURN),
        ({"add_generation_prompt": False}, {}),
    ],
    ids=str,
)
def test_a_final_assistant_message(api, reference, fields, as_in_transformers):
    post(api, messages=BEGUN, max_tokens=1, **fields).raise_for_status()
    expected = reference.tokenizer.apply_chat_template(BEGUN, tokenize=False, **as_in_transformers)
    assert reference.tokenizer.decode(api.last_request.token_ids) == expected


def test_truncation_keeps_the_end(api, reference):
    post(api, truncate_prompt_tokens=9, max_tokens=1).raise_for_status()
    whole = reference.tokenizer.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    assert api.last_request.token_ids.tolist() == reference.tokenizer.encode(whole)[-9:]


def test_special_tokens_are_shown_on_request(api):
    with wanting(api.engine, "<|box_start|>1<|box_end|>"):
        assert texts(post(api)) == ["1"]
        assert texts(post(api, skip_special_tokens=False)) == ["<|box_start|>1<|box_end|>"]


def test_media_are_described_once(api):
    messages = [{"role": "user", "content": [image_part(data_url(A))]}]
    [described] = post(api, messages=messages, max_tokens=1).json()["media"]
    first, *rest = events_of(post(api, messages=messages, max_tokens=1, n=2, stream=True))
    assert first["media"] == [described]
    assert not any("media" in body for body in (*rest, post(api).json()))


def test_a_waiting_request_keeps_none_of_its_messages(engine):
    def parts():
        return sum(type(item) in (ImagePart, MediaSource, TextPart) for item in gc.get_objects())

    class Counting(LocalModel):
        def generate(self, *arguments):
            held.append(parts())
            return super().generate(*arguments)

    held = []
    with local_api(engine, Counting(engine)) as api:
        gc.collect()
        before = parts()
        post(api, messages=[*BEGUN, {"role": "user", "content": [image_part(data_url(A))]}], max_tokens=1)
    assert held == [before]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"n": 17}, "n", "16 (--max-best-of)"),
        ({"n": 0}, "n", "1"),
        (CONTINUED | NEW_TURN, "continue_final_message", "both"),
        (CONTINUED | {"response_format": {"type": "json_object"}}, "continue_final_message", "format"),
        ({"functions": [{"name": "f"}]}, "functions", "Not supported"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids", "Not supported"),
    ],
    ids=str,
)
def test_refusals(api, fields, param, cause):
    response = post(api, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]


@pytest.mark.parametrize("kind", ["json", "json_schema"])
def test_a_schema_with_properties_but_no_type_gives_an_object(api, kind):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = post(api, response_format={"type": kind, "value": schema}, n=6, temperature=2, seed=1, max_tokens=60).json()
    assert [list(json.loads(choice["message"]["content"])) for choice in reply["choices"]] == [["ok"]] * 6


def test_tool_results_are_shown_in_the_order_of_their_calls(api):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in "ba"]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}, *results]
    text = httpx.post(f"{api.url}/chat_tokenize", json={"messages": messages}).json()["templated_text"]
    assert text.index("result a") < text.index("result b")


@pytest.mark.parametrize("field", [{"stop_sequences": ["a"]}, {"typical_p": 0.1}, {"no_repeat_ngram_size": 2}])
def test_another_servers_field_is_refused_on_every_route(api, field):
    assert post(api, **field).json()["error"]["param"] in field
    assert httpx.post(f"{api.url}/v1/completions", json={"prompt": "a", **field}).json()["error"]["param"] in field
    assert httpx.post(f"{api.url}/generate", json={"inputs": "a", "parameters": field}).status_code == 422


def test_what_choices_take_from_each_other_is_not_reported_as_cached(api):
    messages = [{"role": "system", "content": "A prompt that no other test sends. " * 3}]
    first, second = (post(api, messages=messages, n=2, max_tokens=1).json()["usage"] for _ in range(2))
    assert first["prompt_tokens_details"] == {"cached_tokens": 0}
    assert second["prompt_tokens_details"] == {"cached_tokens": (second["prompt_tokens"] - 1) // 16 * 16}


def test_tenants_with_different_salts_share_nothing(api):
    messages = [{"role": "system", "content": [image_part(data_url(png(112, 112, seed=19)))]}]
    counts, pixels = api.engine.scheduler.counts, api.service.preparer.decoder.cache

    def shared(**fields):
        before = counts.image_misses, pixels.held_bytes
        usage = post(api, messages=messages, max_tokens=1, **fields).json()["usage"]
        after = counts.image_misses, pixels.held_bytes
        return {usage["prompt_tokens_details"]["cached_tokens"] > 0, after[0] == before[0], after[1] == before[1]}

    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": ""}]
    assert [shared(**salt) for salt in salts] == [{False}] * 4
    assert [shared(**salt) for salt in salts] == [{True}] * 4


def test_the_salt_and_the_priority_work_on_every_route(api):
    fields = {"cache_salt": "a", "priority": -3}
    post(api, **fields)
    salt = api.last_request.cache_salt
    for route, body in [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1} | fields),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1} | fields}),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}} | fields),
    ]:
        http.post(api.url + route, json=body).raise_for_status()
        assert salt
        assert (api.last_request.cache_salt, api.last_request.priority) == (salt, -3)


def test_mineru_can_ban_repeats(api):
    fields = {"logit_bias": {"64": 100, "65": 50}, "temperature": 0, "max_tokens": 4}
    assert texts(post(api, **fields)) == ["aaaa"]
    assert texts(post(api, vllm_xargs={"no_repeat_ngram_size": 3, "debug": False}, **fields)) == ["aaab"]


def test_bookkeeping_fields_and_those_without_an_effect_are_accepted(api):
    bookkeeping = {"user": "u", "metadata": {"a": "b"}, "store": False, "prompt_cache_key": "k", "unheard_of": 1}
    idle = {"repetition_detection": {"min_count": 3}, "thinking_token_budget": 5, "return_token_ids": True}
    assert texts(post(api, temperature=0, **bookkeeping, **idle)) == texts(post(api, temperature=0))


def test_tokens_can_be_named_by_their_ids(api):
    fields = {"logit_bias": {"64": 100}, "max_tokens": 1, "return_tokens_as_token_ids": True}
    chat = post(api, logprobs=True, **fields).json()["choices"][0]["logprobs"]["content"]
    completion = http.post(f"{api.url}/v1/completions", json={"prompt": "a", "logprobs": 0} | fields).json()
    assert [chat[0]["token"]] == completion["choices"][0]["logprobs"]["tokens"] == ["token_id:64"]


def test_the_time_for_a_token_does_not_shrink_with_n(api, monkeypatch):
    records, tally = [], Tally()
    monkeypatch.setattr(requests, "_count", lambda record, _, count=requests._count: records.append((record, count)))
    post(api, n=4, max_tokens=11, ignore_eos=True, temperature=1)
    wait_for(lambda: records, 10, every=0.01)
    [(record, count)] = records
    record.stages = [Stage("prefill", 0, 1), Stage("generate", 1, 11)]
    count(record, tally)
    totals = {name: value for (name, _, bucket), value in tally.take().items() if bucket == -1}
    assert totals["qwen2vl_time_per_output_token_seconds"] == totals["tgi_request_mean_time_per_token_duration"] == 1


def test_sglangs_and_llama_cpps_names_have_their_effect(api):
    assert texts(post(api, regex="yes", vllm_xargs=[], n_predict=-1)) == ["yes"]
    post(api, max_tokens=None, n_predict=2, repeat_penalty=1.5)
    assert (api.last_request.sampling.max_tokens, api.last_request.sampling.repetition_penalty) == (2, 1.5)
