"""`repetition_detection` and `repetition_retries` over HTTP."""

import logging

import pytest

from engine.local import Options
from tests.support.chats import A, as_openai, user
from tests.support.http import wait_for
from tests.support.steering import wanting
from tests.support.tgi import events_of, http

ROUTES = {"/v1/chat/completions": {"messages": as_openai(user("Hi"))}, "/v1/completions": {"prompt": "Hi"}}
CHAT, COMPLETIONS = ROUTES
THRICE = {"max_pattern_size": 4, "min_count": 3}


def post(api, path, **fields):
    return http.post(api.url + path, json=ROUTES.get(path, {}) | fields, timeout=60)


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


@pytest.mark.parametrize("path", ROUTES)
def test_a_loop_ends_as_in_vllm_whole_and_streamed(api, path):
    with wanting(api.engine, "xy" + "ab" * 9):
        whole = post(api, path, repetition_detection=THRICE).json()
        chunks = events_of(post(api, path, repetition_detection=THRICE, stream=True))
    for replies in ([whole], chunks):
        *_, last = choices = [reply["choices"][0] for reply in replies]
        assert "".join(map(text_of, choices)) == "xyababab"
        assert (last["finish_reason"], last["stop_reason"]) == ("repetition", "repetition_detected")
        assert "repetition_retries" not in last


def test_auto_is_named_or_implied_and_otherwise_off(api):
    reply = post(api, COMPLETIONS, allowed_token_ids=[64], max_tokens=500, repetition_detection="auto")
    assert [(each["text"], each["finish_reason"]) for each in reply.json()["choices"]] == [("a" * 400, "repetition")]
    for retries, rule in ((1, api.last_request.sampling.loop_rule), (0, None)):
        post(api, COMPLETIONS, max_tokens=1, repetition_retries=retries).raise_for_status()
        assert api.last_request.sampling.loop_rule == rule


def test_each_choice_is_repaired_and_counted(api, engine, caplog):
    fields = {"allowed_token_ids": list(range(94)), "max_tokens": 40, "temperature": 0, "seed": 0}
    fields |= {"repetition_detection": THRICE, "repetition_retries": 6, "logprobs": True, "frequency_penalty": 1}
    tally, chat = api.service._observer._tally, user(A, "abbabaaabbbab")
    api.assert_nothing_is_held()
    tally.take()
    with caplog.at_level(logging.INFO, "deployments.telemetry.requests"):
        reply = post(api, CHAT, messages=as_openai(chat), n=4, **fields).json()
        api.assert_nothing_is_held()
        wait_for(lambda: caplog.records, every=0.01)
    choices, texts = reply["choices"], [text_of(choice) for choice in reply["choices"]]
    assert texts[0] == engine.chat(chat, Options(**fields)).text
    assert len(set(texts)) == 4
    assert ["".join(each["token"] for each in choice["logprobs"]["content"]) for choice in choices] == texts
    counts = {name: sum(choice[name] for choice in choices) for name in ("repetition_retries", "discarded_tokens")}
    counts["repetition_stops"] = sum(choice["finish_reason"] == "repetition" for choice in choices)
    logged, metrics = caplog.records[-1].fields, tally.take()
    assert 0 < counts["repetition_stops"] < 4
    assert (
        counts == {name: logged[name] for name in counts} == {n: metrics[f"qwen2vl_{n}_total", "", -1] for n in counts}
    )
    assert reply["usage"]["completion_tokens"] == logged["output_tokens"] == sum(map(len, texts))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"repetition_detection": True}, 'repetition_detection: Input should be "auto" or an object'),
        ({"repetition_detection": {"min_count": "x"}}, "repetition_detection.min_count: Input should be a valid int"),
        ({"repetition_detection": {"max_pattern_size": 4, "min_count": 1}}, "min_count of at least 2"),
        ({"repetition_detection": {"max_pattern_size": -1}}, "0 <= min_pattern_size <= max_pattern_size"),
        ({"repetition_detection": THRICE | {"min_pattern_size": 5}}, "0 <= min_pattern_size <= max_pattern_size"),
        ({"repetition_detection": {}, "repetition_retries": 1}, "a max_pattern_size of 0 turns off"),
        ({"repetition_retries": 9}, "repetition_retries: Input should be less than or equal to 8"),
        ({"repetition_retries": 1, "stream": True}, "repetition_retries: It cannot go with stream"),
    ],
)
def test_refusals(api, fields, message):
    for path in ROUTES:
        reply = post(api, path, **fields)
        assert reply.status_code == 400
        assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize("fields", [{"repetition_detection": "auto"}, {"parameters": {"repetition_retries": 1}}])
def test_tgis_routes_do_not_drop_the_fields_in_silence(api, fields):
    reply = post(api, "/generate", inputs="Hi", **fields)
    assert (reply.status_code, "Not supported" in reply.json()["error"]) == (422, True)
