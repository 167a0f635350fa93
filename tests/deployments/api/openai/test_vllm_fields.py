"""The request fields and routes that vLLM adds to OpenAI's."""

import pytest
import torch
from transformers import AutoTokenizer

from deployments.api.openai import prompt_logprobs
from tests.support.agreement import TOLERANCE
from tests.support.api import local_api
from tests.support.chats import A, as_openai, user
from tests.support.steering import wanting
from tests.support.tgi import events_of, http
from tests.support.videos import LOSSLESS, OWN_SIZE, encoded, panning, send, video_part

HI = as_openai(user("Hi"))
ROUTES = {"/v1/chat/completions": {"messages": HI}, "/v1/completions": {"prompt": "Hi"}}
CHAT, COMPLETIONS = ROUTES


@pytest.fixture(scope="module")
def theirs(tiny):
    return AutoTokenizer.from_pretrained(tiny)


def post(api, path, **fields):
    return http.post(api.url + path, json=ROUTES.get(path, {}) | fields)


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "text", "reason", "written"),
    [
        ({}, "abcé", None, "abcé<|im_end|>"),
        ({"stop": "bc"}, "a", "bc", "abc"),
        ({"stop": "bc", "include_stop_str_in_output": True}, "abc", "bc", "abc"),
        ({"stop_token_ids": [66], "ignore_eos": True}, "ab", 66, "abc"),
        ({"stop_token_ids": [66], "include_stop_str_in_output": True}, "abc", 66, "abc"),
    ],
)
def test_stops_and_token_ids_whole_and_streamed(api, theirs, path, fields, text, reason, written):
    with wanting(api.engine, "abcé"):
        whole = post(api, path, return_token_ids=True, **fields).json()
        chunks = events_of(post(api, path, return_token_ids=True, stream=True, **fields))
    for replies in ([whole], chunks):
        choices = [reply["choices"][0] for reply in replies]
        assert ("".join(map(text_of, choices)), choices[-1]["stop_reason"]) == (text, reason)
        assert [i for choice in choices for i in choice.get("token_ids", [])] == theirs.encode(written)
        prompts = [each.get("prompt_token_ids") for each in (replies if path == CHAT else choices)]
        assert prompts == [api.last_request.token_ids.tolist()] + [None] * (len(prompts) - 1)


def test_a_stop_token_that_cuts_a_format_short_is_not_a_valid_answer(api):
    [choice] = post(api, CHAT, guided_choice=["abc"], stop_token_ids=[65]).json()["choices"]
    assert (text_of(choice), choice["finish_reason"], choice["stop_reason"]) == ("a", "length", 65)


def test_min_p_reaches_the_sampler(api):
    asked = ({"temperature": 0}, {"temperature": 9, "min_p": 1}, {"temperature": 9})
    greedy, narrow, wide = (post(api, CHAT, max_tokens=6, seed=0, **each).json()["choices"] for each in asked)
    assert greedy == narrow != wide


def test_prompt_logprobs_and_echo_agree_with_transformers(api, reference, theirs):
    reply = post(api, CHAT, max_tokens=1, n=2, prompt_logprobs=2, return_token_ids=True).json()
    ids, (first, *listed) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    with torch.inference_mode():
        expected = reference.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    assert first is None
    for token_id, entries, row in zip(ids[1:], listed, expected, strict=True):
        assert set(map(int, entries)) == {token_id, *row.topk(2).indices.tolist()}
        for key, entry in entries.items():
            assert entry["logprob"] == pytest.approx(float(row[int(key)]), abs=TOLERANCE)
            assert entry["rank"] == pytest.approx(int((row >= row[int(key)]).sum()), abs=0 if entry["rank"] < 3 else 2)
        assert entries[str(token_id)]["decoded_token"] == theirs.decode([token_id])

    choices = post(api, COMPLETIONS, prompt=[ids, ids[:3]], n=2, max_tokens=1, echo=True, logprobs=1).json()["choices"]
    assert [len(choice["prompt_logprobs"]) for choice in choices] == [len(ids), len(ids), 3, 3]
    columns = choices[1]["logprobs"]
    assert choices[1]["text"].startswith(theirs.decode(ids))
    assert (columns["token_logprobs"][0], columns["text_offset"][-1]) == (None, len(theirs.decode(ids)))
    chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert columns["token_logprobs"][1:-1] == pytest.approx(chosen, abs=TOLERANCE)


def test_too_many_prompt_logprobs_are_refused(api, monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "MAX_PROMPT_LOGPROBS", 11)
    assert [post(api, COMPLETIONS, prompt_logprobs=2, max_tokens=1, n=n).status_code for n in (1, 2)] == [200, 400]


def test_a_prompt_of_token_ids_is_answered_like_its_text(api, theirs):
    prompts = ("Hello", theirs.encode("Hello"), [theirs.encode("Hello")])
    replies = [post(api, COMPLETIONS, prompt=each, max_tokens=4, temperature=0, echo=True).json() for each in prompts]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]


@pytest.mark.parametrize(
    "grammar",
    ['\n  root ::= "x" pair\n\n  pair ::= "(" pair ")" | [0-9]', '?start: "x" reply\nreply: "(" reply ")" | /[0-9]/'],
    ids=["GBNF", "Lark"],
)
def test_a_grammar_holds(api, grammar):
    with wanting(api.engine, "y((7]]]"):
        [choice] = post(api, CHAT, structured_outputs={"grammar": grammar}).json()["choices"]
    assert (text_of(choice), choice["finish_reason"]) == ("x((7))", "stop")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"min_p": 1.5}, "min_p", "from 0 to 1"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "only 4"),
        ({"min_tokens": 10**9}, "min_tokens", "can have only"),
        ({"stop_token_ids": [-1]}, "stop_token_ids", "ids are from 0"),
        ({"allowed_token_ids": [10**30]}, "allowed_token_ids", "ids are from 0"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "no token"),
        ({"allowed_token_ids": [64], "bad_words": ["aa"]}, None, "No token is left"),
        ({"bad_words": ["a"] * 129}, "bad_words", "limit is 128"),
        ({"bad_words": ["a", " "]}, "bad_words[1]", "from 1 to 256"),
        ({"bad_words": ["a" * 33]}, "bad_words[0]", "limit is 32"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "from -1"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
        ({"guided_grammar": "root ::= other"}, "guided_grammar", "'other' not found"),
        ({"guided_grammar": "root ::= " + "(" * 5000}, "guided_grammar", "too complex"),
        ({"prompt": [1, "a"]}, "prompt", "list of token ids"),
        ({"prompt": [[1], [10**9]]}, "prompt[1]", "ids are from 0"),
    ],
)
def test_refusals(api, fields, param, words):
    response = post(api, COMPLETIONS, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_media_io_kwargs_choose_the_frames(api):
    part = video_part(encoded(panning(20), 5, **LOSSLESS), **OWN_SIZE)
    for video, processor, frames in [
        ({"num_frames": -1, "fps": -1}, {}, 8),
        ({"num_frames": 12}, {}, 12),
        ({"num_frames": 64}, {}, 20),
        ({"fps": 4}, {}, 16),
        ({"fps": 4, "num_frames": 10}, {}, 10),
        ({"num_frames": 12}, {"fps": 1}, 4),
    ]:
        reply = send(api, part, media_io_kwargs={"video": video}, mm_processor_kwargs=processor).json()
        assert reply["media"][0]["frames"] == frames
    refused = send(api, part, media_io_kwargs={"video": {"video_backend": "opencv_dynamic"}}).json()
    assert refused["error"]["param"] == "media_io_kwargs.video.video_backend"


def test_tokenize_and_detokenize(api, theirs, reference):
    text = "Grüße <|im_end|>東京"
    assert post(api, "/tokenize", prompt=text, return_token_strs=True).json() == {
        "count": len(theirs.encode(text)),
        "max_model_len": api.engine.limits.max_total_tokens,
        "tokens": theirs.encode(text),
        "token_strs": theirs.tokenize(text),
    }
    chat = user(A, "What is this?")
    ids = post(api, "/tokenize", messages=as_openai(chat)).json()["tokens"]
    assert ids == reference.inputs(chat)["input_ids"][0].tolist()
    for tokens in (ids, theirs.encode(text)[:-1]):
        assert post(api, "/detokenize", tokens=tokens).json() == {"prompt": theirs.decode(tokens)}
    assert post(api, "/detokenize", tokens=[-1]).json()["error"]["param"] == "tokens"


def test_the_routes_need_the_key(engine):
    with local_api(engine, api_key="secret") as api:
        refused = [
            http.get(f"{api.url}/version"),
            post(api, "/detokenize", tokens=[]),
            post(api, "/tokenize", prompt=""),
        ]
        assert [response.status_code for response in refused] == [401] * 3
        headers = {"Authorization": "Bearer secret"}
        version, info = (http.get(f"{api.url}/{path}", headers=headers).json() for path in ("version", "info"))
        assert version == {"version": info["version"]}
