"""The HTTP API of a real server, through the `openai` client where it can say what is needed."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.chats import CHATS, A, as_openai, data_url, image_part, mixed_chats, png, user
from tests.support.http import assert_served_answer_agrees, client_of, endless_stream, picture_host, post
from tests.support.videos import OWN_SIZE, encoded, panning, video_part

MAX_BODY_BYTES = 64 * 2**20


def events(response):
    *lines, done = response.text.split("\n\n")[:-1]
    assert done == "data: [DONE]"
    return [ChatCompletionChunk.model_validate_json(line.removeprefix("data: ")) for line in lines]


def with_image(url, **fields):
    return [{"role": "user", "content": [{"type": "text", "text": "?"}, image_part(url) | fields]}]


def test_32_mixed_requests_at_once_agree_with_transformers(server, reference):
    chats = [*CHATS.values(), *mixed_chats(28)]
    with ThreadPoolExecutor(32) as pool:
        replies = list(
            pool.map(lambda c: post(server, messages=as_openai(c), max_tokens=8, temperature=0).json(), chats)
        )
    for chat, reply in zip(chats, replies, strict=True):
        [ids] = reference.generate(chat, max_tokens=8)
        assert reply["choices"][0]["message"]["content"] == reference.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", CHATS)
def test_log_probabilities_agree_with_transformers(server, reference, kind):
    assert_served_answer_agrees(server, CHATS[kind], reference)


def test_a_whole_reply(server, tiny):
    reply = ChatCompletion.model_validate(post(server, max_completion_tokens=3, logprobs=True, top_logprobs=2).json())
    [choice] = reply.choices
    assert (reply.model, choice.finish_reason) == (str(tiny), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (59, 3, 62)
    for entry in choice.logprobs.content:
        first, second = entry.top_logprobs
        assert (entry.bytes, entry.logprob) == (first.bytes, first.logprob)
        assert first.logprob > second.logprob


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(server, include_usage):
    fields = {"max_tokens": 300, "temperature": 2, "seed": 3, "ignore_eos": True, "logprobs": True}
    post(server, max_tokens=1)  # so that both find the prompt in the cache
    whole = ChatCompletion.model_validate(post(server, **fields).json())
    response = post(server, **fields, stream=True, stream_options={"include_usage": include_usage})
    assert response.headers["content-type"].startswith("text/event-stream")
    chunks = events(response)
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage) == ([], whole.usage)
    choices = [chunk.choices[0] for chunk in chunks]
    assert not any(chunk.usage for chunk in chunks)
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * 300 + ["length"]
    text = "".join(choice.delta.content for choice in choices)
    assert text == whole.choices[0].message.content
    assert any(0x7F < ord(character) != 0xFFFD for character in text)  # some character took several tokens
    assert [choice.logprobs.content[0] for choice in choices[1:]] == whole.choices[0].logprobs.content


def test_tokens_arrive_before_the_answer_ends(server):
    with endless_stream(server, logprobs=True) as stream:
        assert [next(stream).choices[0].finish_reason for _ in range(5)] == [None] * 5


def test_stop_strings(server):
    fields = {"max_tokens": 40, "temperature": 1, "seed": 1, "logit_bias": dict.fromkeys(map(str, range(64, 74)), 100)}
    text = post(server, **fields).json()["choices"][0]["message"]["content"]
    stop = text[20:23]
    reply = post(server, **fields, stop=stop).json()
    assert reply["choices"][0]["message"]["content"] == text[: text.index(stop)]
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens"] == text.index(stop) + 3
    streamed = events(post(server, **fields, stop=["never", stop], stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in streamed) == text[: text.index(stop)]


def test_null_means_unset(server):
    names = "model stream stream_options temperature top_k n tools logit_bias logprobs response_format user".split()
    assert (
        post(server, max_tokens=4, **dict.fromkeys(names)).json()["choices"]
        == post(server, max_tokens=4).json()["choices"]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    body = {"messages": CHATS["text"], "max_tokens": 4}
    saved = json.dumps(body, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(encoding)
    reply = httpx.post(f"{server.url}/v1/chat/completions", content=saved)
    assert reply.json()["choices"] == post(server, **body).json()["choices"]


def test_every_way_to_give_an_image(server, pictures):
    def answer(messages):
        return post(server, messages=messages, max_tokens=4, logprobs=True).json()["choices"]

    answer(with_image(data_url(A)))  # a prompt that is cached rounds differently from a new one
    expected = answer(with_image(data_url(A)))
    assert answer(with_image(f"http://{pictures[0]}/moved")) == expected
    assert answer(with_image("", image_url=data_url(A))) == expected


def test_low_detail(server):
    url = data_url(png(1008, 1008))
    high, low = (
        post(server, messages=with_image("", image_url={"url": url, "detail": detail}), max_tokens=1).json()["usage"]
        for detail in ("high", "low")
    )
    assert high["prompt_tokens"] - low["prompt_tokens"] == 36 * 36 - 18 * 18


def test_a_loopback_host_that_was_not_allowed_is_never_contacted(server):
    with picture_host({"/a.png": A}) as (address, asked):
        response = post(server, messages=with_image(f"http://{address}/a.png"))
    assert response.status_code == 400
    assert "--allowed-media-hosts" in response.json()["error"]["message"]
    assert not asked


BAD = {
    "no messages": ({"messages": []}, "messages", "at least 1"),
    "role": ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "'user'"),
    "no content": ({"messages": [{"role": "user", "content": None}]}, "messages[0].content", "required"),
    "part type": ({"messages": user({"type": "input_audio"})}, "messages[0].content[0]", "input_audio"),
    "no url": (
        {"messages": user({"type": "image_url", "image_url": {}})},
        "messages[0].content[0].image_url.url",
        "required",
    ),
    "scheme": ({"messages": with_image("ftp://pictures.invalid/a")}, "messages[0].content[1]", "http, https or data"),
    "base64": ({"messages": with_image("data:image/png;base64,@@@@")}, "messages[0].content[1]", "base64"),
    "not a picture": ({"messages": with_image(data_url(b"hello"))}, "messages[0].content[1]", "not a picture"),
    "cut off": ({"messages": with_image(data_url(A[:999]))}, "messages[0].content[1]", "damaged"),
    "long prompt": ({"messages": as_openai(user("x" * 41000))}, "messages", "40959 (--max-input-tokens)"),
    "long answer": ({"max_tokens": 40950}, "max_tokens", "40960 (--max-total-tokens)"),
    "type": ({"temperature": "hot"}, "temperature", "number"),
    "range": ({"top_p": 2}, "top_p", "from 0 to 1"),
    "token id": ({"logit_bias": {"5000": 1}}, "logit_bias", "0 to 1099"),
    "n": ({"n": 17}, "n", "16 (--max-best-of)"),
    "format": ({"guided_json": {"type": "text"}}, "guided_json", "Invalid type"),
    "unsupported": ({"typical_p": 0.1}, "typical_p", "except as 1"),
    "pixels": ({"messages": with_image("x", max_pixels=0)}, "messages[0].content[1].max_pixels", "1"),
    "zero": ({"max_completion_tokens": 0}, "max_completion_tokens", "1"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_with_its_cause(server, case, stream):
    fields, param, cause = BAD[case]
    response = post(server, stream=stream, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"messages":[{"role":"user","content":"\\ud83d"}]}'],
    ids=["empty", "cut off", "list", "binary", "deep", "half a pair"],
)
def test_a_bad_body_is_refused(server, body):
    response = httpx.post(f"{server.url}/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_past_the_limit(server):
    response = httpx.post(f"{server.url}/v1/chat/completions", content=b" " * (MAX_BODY_BYTES + 1), timeout=60)
    assert response.status_code == 413
    assert str(MAX_BODY_BYTES) in response.json()["error"]["message"]


def test_models_and_unknown_routes(server, tiny):
    client = client_of(server)
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(str(tiny), 40960)]
    assert client.models.retrieve("any/name").id == str(tiny)
    with pytest.raises(openai.NotFoundError, match="/v1/moderations"):
        client.moderations.create(model="m", input="x")


def test_the_three_chat_formats_stream_one_answer_through_the_proxy(server):
    client, messages = client_of(server), [{"role": "user", "content": "Hello"}]
    chat = client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=16)
    events = client.responses.create(model="m", input=messages, temperature=0, max_output_tokens=16, stream=True)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    other = anthropic.Anthropic(base_url=server.url, api_key="unused")
    with other.messages.stream(model="m", messages=messages, max_tokens=16, extra_body={"temperature": 0}) as stream:
        assert "".join(stream.text_stream) == "".join(deltas) == chat.choices[0].message.content != ""


def test_video_a_schema_and_several_choices_cross_every_process(server, api):
    """tests/deployments/api checks these in one process, so here it is enough that the answers are the same."""
    schema = {"type": "object", "properties": {"n": {"enum": list(range(50))}}, "required": ["n"]}
    fields = {
        "messages": user(video_part(encoded(panning(12)), **OWN_SIZE), image_part(data_url(A))),
        "response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": schema, "strict": True}},
        **{"n": 3, "temperature": 3, "seed": 1, "max_tokens": 30},
    }
    for target in (server, api):  # so that both have the same in their caches
        post(target, messages=fields["messages"], max_tokens=1)
    served, local = (post(target, **fields).raise_for_status().json() for target in (server, api))
    assert [served[key] for key in ("choices", "media", "usage")] == [
        local[key] for key in ("choices", "media", "usage")
    ]
    streamed = ["", "", ""]
    for chunk in events(post(server, **fields, stream=True)):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == [choice["message"]["content"] for choice in served["choices"]]
    assert len(set(streamed)) > 1


def test_tgis_routes_and_the_pages_behind_serves_proxy(server, api):
    prompt, options = f"![]({data_url(A)})Hi", {"max_new_tokens": 8, "details": True}
    served, local = (InferenceClient(base_url=target.url) for target in (server, api))
    expected = local.text_generation(prompt, **options).generated_text
    assert served.text_generation(prompt, **options).generated_text == expected
    assert list(served.text_generation(prompt, stream=True, **options))[-1].generated_text == expected
    assert httpx.get(f"{server.url}/info").json()["max_total_tokens"] == 40960
    for page in ("/", "/docs", "/openapi.json", "/playground/main.js"):
        assert httpx.get(server.url + page).status_code == 200
