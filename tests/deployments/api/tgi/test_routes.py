import re
import time
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, OverloadedError, ValidationError

from deployments.api.http.raw_prompt import raw_chats
from deployments.api.routes import create_api
from deployments.ingress.errors import unavailable
from deployments.settings import Settings
from engine.checkpoint.spec import GenerationDefaults
from tests.support.agreement import TOLERANCE
from tests.support.api import local_api
from tests.support.chats import A, B, as_openai, data_url, user
from tests.support.tgi import assert_fits_tgi, events_of, http, needs_tgi_spec, scripted

CHAT = user(A, "What is this?", B)
TEMPLATED = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    f"<|im_start|>user\n![]({data_url(A)})What is this?![]({data_url(B)})<|im_end|>\n<|im_start|>assistant\n"
)


class Operation(NamedTuple):
    path: str
    example: dict | None  # of its body
    needs_key: bool


ROUTES = [
    Operation(
        path,
        o["requestBody"]["content"]["application/json"]["schema"]["examples"][0] if verb == "post" else None,
        "security" in o,
    )
    for path, verbs in create_api(SimpleNamespace(settings=Settings(api_key="a")), None).openapi()["paths"].items()
    for verb, o in verbs.items()
]


@pytest.fixture(scope="module")
def client(api):
    return InferenceClient(api.url, token="-", provider="hf-inference")  # `get_endpoint_info` wants it named


def generate(api, route="/generate", inputs="Hello", **parameters):
    return http.post(api.url + route, json={"inputs": inputs, "parameters": {"max_new_tokens": 4} | parameters})


def call(api, operation, **options):
    return http.request(
        "POST" if operation.example else "GET", api.url + operation.path, json=operation.example, **options
    )


def test_a_prompt_with_images_is_answered_as_transformers_answers_it(api, client, reference):
    reply = client.text_generation(TEMPLATED, max_new_tokens=5, details=True, top_n_tokens=3)
    assert api.last_request.token_ids.tolist() == reference.inputs(CHAT)["input_ids"][0].tolist()
    [ids] = reference.generate(CHAT, max_tokens=5)
    details = reply.details
    assert reply.generated_text == reference.tokenizer.decode(ids, skip_special_tokens=True)
    assert [token.id for token in details.tokens] == ids
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 5, None)
    for token, top, row in zip(details.tokens, details.top_tokens, reference.logprobs(CHAT, ids), strict=True):
        assert abs(token.logprob - row[token.id]) < TOLERANCE
        assert [other["id"] for other in top] == row.topk(3).indices.tolist()


def test_a_stream_has_the_whole_answers_tokens(client):
    options = {"max_new_tokens": 6, "details": True, "do_sample": True, "seed": 7, "return_full_text": True}
    whole = client.text_generation("Hello", **options)
    *early, last = steps = list(client.text_generation("Hello", stream=True, **options))
    assert [(s.index, s.token.id, s.token.text) for s in steps] == [
        (index, token.id, token.text) for index, token in enumerate(whole.details.tokens, 1)
    ]
    assert all(step.generated_text is None and step.details is None for step in early)
    assert last.generated_text == whole.generated_text == "Hello" + "".join(step.token.text for step in steps)
    assert (last.details.seed, last.details.generated_tokens, last.details.finish_reason) == (7, 6, "length")


def test_the_reply_gives_the_sizes_of_images(api):
    media = generate(api, inputs=TEMPLATED).json()["media"]
    assert [(image["width"], image["processed_width"]) for image in media] == [(170, 168), (60, 56)]
    assert events_of(generate(api, "/generate_stream", TEMPLATED))[0]["media"] == media


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, (0, 0, 1)),
        ({"seed": 1, "temperature": 1, "top_p": 1, "top_k": None}, (0, 0, 1)),
        ({"do_sample": True}, (1, 0, 1)),
        ({"temperature": 0.5}, (0.5, 0, 1)),
        ({"top_k": 5}, (1, 5, 1)),
        ({"top_p": 0.5}, (1, 0, 0.5)),
    ],
)
def test_greedy_unless_asked_whatever_the_checkpoint_says(api, monkeypatch, parameters, expected):
    opinionated = replace(api.engine.spec, generation=GenerationDefaults(0.7, 0.001, 1, 1.3))
    monkeypatch.setattr(api.engine, "spec", opinionated)
    with local_api(api.engine) as server:
        generate(server, **parameters).raise_for_status()
        sampling = server.last_request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (*expected, 1)


def test_penalties_reach_the_sampler(api):
    generate(api, repetition_penalty=1.5, frequency_penalty=-1).raise_for_status()
    assert (api.last_request.sampling.repetition_penalty, api.last_request.sampling.frequency_penalty) == (1.5, -1)


@pytest.mark.parametrize("wanted", [None, 2000, 10**9])
def test_an_answer_may_fill_the_context(api, wanted):
    with scripted(api, api.engine.spec.eos_token_ids):
        generate(api, max_new_tokens=wanted).raise_for_status()
    room = api.engine.limits.max_total_tokens - len(api.last_request.token_ids)
    assert api.last_request.sampling.max_tokens == min(wanted or room, room)


@pytest.mark.parametrize(
    ("written", "stop", "text", "reason"),
    [
        ("one, two<|im_end|>", [], "one, two", "eos_token"),
        ("one, two, three", ["three", ", two"], "one, two", "stop_sequence"),
        ("one, two<|im_end|>", ["two!"], "one, two", "eos_token"),  # held back, and then no stop after all
        ("<|box_start|>(1,2)<|box_end|> and", ["<|box_end|>"], "(1,2)", "stop_sequence"),
        ("a🦜東b", ["東"], "a🦜東", "stop_sequence"),
    ],
)
def test_how_an_answer_ends(api, written, stop, text, reason):
    tokenizer = api.engine.tokenizer
    parameters = {"stop": stop, "details": True, "max_new_tokens": 50}
    with scripted(api, tokenizer.encode(written)):
        whole = generate(api, **parameters).json()
    with scripted(api, tokenizer.encode(written)):
        steps = events_of(generate(api, "/generate_stream", **parameters))
    tokens = whole["details"]["tokens"]
    assert (whole["generated_text"], whole["details"]["finish_reason"]) == (text, reason)
    assert (steps[-1]["generated_text"], steps[-1]["details"]["finish_reason"]) == (text, reason)
    assert [step["token"] for step in steps] == tokens
    assert "".join(token["text"] for token in tokens if not token["special"]) == text
    assert [token["text"] for token in tokens if token["special"]] == re.findall(r"<\|\w+\|>", written)


def test_a_stop_string_that_ends_inside_a_token_ends_the_text(api, monkeypatch):
    monkeypatch.setattr(api.engine.tokenizer, "token_bytes", {1: b"one", 2: b" the", 3: b" other"}.get)
    with scripted(api, [1, 2, 3]):
        reply = generate(api, stop=["e t"], details=True).json()
    assert (reply["generated_text"], [token["text"] for token in reply["details"]["tokens"]]) == (
        "one t",
        ["one", " t"],
    )


def test_best_of_returns_the_likeliest_and_seeds_that_repeat_each(api, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # best_of takes no seed
    best = generate(api, best_of=4, do_sample=True, details=True).json()["details"]
    others = best["best_of_sequences"]
    means = [fmean(token["logprob"] for token in sequence["tokens"]) for sequence in [best, *others]]
    assert len(set(means)) == 4
    assert means[0] == max(means)
    for other in others:
        assert generate(api, do_sample=True, seed=other["seed"]).json() == {"generated_text": other["generated_text"]}


def test_truncate_keeps_the_end(api):
    text = "one two three four five six seven"
    response = generate(api, inputs=text, truncate=3)
    assert api.last_request.token_ids.tolist() == api.engine.tokenizer.encode(text)[-3:]
    assert response.headers["x-prompt-tokens"] == "3"


SCHEMA = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
OBJECT = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ({"type": "regex", "value": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"type": "json", "value": SCHEMA}, OBJECT),
        ({"type": "json_object", "value": '{"enum": [12]}'}, "12"),
        ({"type": "json_schema", "value": {"name": "answer", "schema": SCHEMA}}, OBJECT),
    ],
)
def test_grammars(client, grammar, pattern):
    reply = client.text_generation("Hello", grammar=grammar, max_new_tokens=200, details=True)
    assert re.fullmatch(pattern, reply.generated_text)
    assert reply.details.finish_reason == "eos_token"


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"typical_p": 0.9}, "parameters.typical_p"),
        ({"watermark": True}, "parameters.watermark"),
        ({"adapter_id": "mine"}, "no adapter"),
        ({"decoder_input_details": True, "details": True}, "parameters.decoder_input_details"),
        ({"temperature": 0}, "parameters.temperature"),
        ({"max_new_tokens": 0}, "parameters.max_new_tokens"),
        ({"top_n_tokens": 21}, "parameters.top_n_tokens"),
        ({"best_of": 2}, "needs sampling"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "cannot have a seed"),
        ({"best_of": 2, "do_sample": True, "stream": True}, "cannot be streamed"),
        ({"best_of": 17, "do_sample": True}, "--max-best-of"),
        ({"stop": list("abcdefghijk") * 3}, "--max-stop-sequences"),
        ({"grammar": {"type": "regex", "value": "("}}, "parameters.grammar.value"),
        ({"grammar": {"type": "json", "value": "{"}}, "parameters.grammar.value"),
        ({"prompt": ""}, "inputs"),
        ({"prompt": "See ![](data:,nothing)", "stream": True}, "inputs (character 4)"),
        ({"prompt": "![](data:,)" * 65}, "--max-images"),
    ],
)
def test_refusals_are_the_clients_validation_error(client, parameters, named):
    with pytest.raises(ValidationError, match=f"^Input validation error: .*{re.escape(named)}"):
        client.text_generation(**{"prompt": "Hello", "max_new_tokens": 1} | parameters)


def test_an_answer_that_cannot_fit_is_refused_by_tgis_name(make_engine):
    with local_api(make_engine(max_total_tokens=64)) as server:
        response = generate(server, max_new_tokens=64)
    assert response.status_code == 422
    assert "max_new_tokens of 64" in response.json()["error"]


def test_a_failure_of_the_model(api, client):
    with scripted(api, [None]):
        response = generate(api)
    assert (response.status_code, response.json()["error_type"]) == (424, "generation")
    with scripted(api, [5, None]):
        stream = client.text_generation("Hello", stream=True)
        assert next(stream) == api.engine.tokenizer.token_bytes(5).decode()
        with pytest.raises(GenerationError, match="not finite"):
            next(stream)
    api.assert_nothing_is_held()


def test_overload_and_a_client_that_leaves(api):
    with local_api(api.engine, max_concurrent_requests=1) as server, scripted(api, iter(lambda: 5, None)):
        with http.stream("POST", f"{server.url}/generate_stream", json={"inputs": "Hello"}):
            with pytest.raises(OverloadedError):
                InferenceClient(server.url, token="-").text_generation("Hello")
            openai = http.post(f"{server.url}/v1/completions", json={"prompt": "Hello"})
            assert (openai.status_code, openai.json()["error"]["code"]) == (429, "overloaded")
        server.assert_nothing_is_held()
        assert generate(server).status_code == 200


def test_headers(api):
    started = time.perf_counter()
    headers = generate(api, inputs="Zürich", max_new_tokens=8).headers
    elapsed = time.perf_counter() - started
    counts = [int(headers[f"x-{name}"]) for name in ("compute-characters", "prompt-tokens", "generated-tokens")]
    assert counts == [6, len(api.last_request.token_ids), 8]
    total, *parts = (int(headers[f"x-{name}-time"]) for name in ("total", "validation", "queue", "inference"))
    assert 0 < parts[-1] <= sum(parts) <= total <= 1000 * elapsed
    assert int(headers["x-time-per-token"]) == parts[-1] // 8
    assert float(headers["x-compute-time"]) == pytest.approx(total / 1000, abs=0.002)
    streamed = generate(api, "/generate_stream", "Zürich").headers
    assert (streamed["x-compute-characters"], streamed["x-accel-buffering"]) == ("6", "no")


def test_tokenize_gives_offsets_in_bytes(api, reference):
    text = "Zürich <|box_start|> the end"
    tokens = http.post(f"{api.url}/tokenize", json={"inputs": text}).json()
    assert [token["id"] for token in tokens] == reference.tokenizer.encode(text)
    assert tokens[-1]["stop"] == len(text.encode())
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)


def test_both_tokenizing_routes_count_images(api, reference):
    expected = reference.inputs(CHAT)["input_ids"][0].tolist()
    assert [token["id"] for token in http.post(f"{api.url}/tokenize", json={"inputs": TEMPLATED}).json()] == expected
    chat = http.post(f"{api.url}/chat_tokenize", json={"messages": as_openai(CHAT)}).json()
    assert [token["id"] for token in chat["tokenize_response"]] == expected
    assert chat["templated_text"] == re.sub(r"!\[]\(.*?\)", "<|vision_start|><|image_pad|><|vision_end|>", TEMPLATED)


def test_chat_tokenize_shows_tools(api):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    reply = http.post(f"{api.url}/chat_tokenize", json={"messages": as_openai(user("Hi")), "tools": tools}).json()
    assert "look_up" in reply["templated_text"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/", {"inputs": "Hello", "parameters": {"max_new_tokens": 3}}),
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 3, "temperature": 0}),
        ("/v1/chat/completions", {"messages": as_openai(user("Hello")), "max_tokens": 3, "temperature": 0}),
    ],
)
def test_invocations_answers_as_the_route_that_the_body_suits(api, route, body, stream):
    direct, invoked = (
        re.sub(
            r'"(id": ?"[^"]*"|(created|cached_tokens)": ?\d+)',
            "",
            http.post(api.url + path, json=body | {"stream": stream}).text,
        )
        for path in (route, "/invocations")
    )
    assert "error" not in direct
    assert invoked == direct


def test_info(api, client):
    info, limits = client.get_endpoint_info(), api.engine.limits
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (limits.max_input_tokens, limits.max_total_tokens)
    assert client.health_check()


class Asleep:
    """It has no `limits` or `generate`, which would wake it."""

    failed = False

    async def probe(self):
        if self.failed:
            raise unavailable("It failed to start.")


def test_what_needs_no_model_wakes_none(api):
    with local_api(api.engine, model := Asleep(), max_total_tokens=500) as server:
        info = http.get(f"{server.url}/info").json()
        assert (info["max_input_tokens"], info["max_total_tokens"]) == (499, 500)
        for operation in ROUTES:
            if operation.path in ("/ping", "/tokenize", "/chat_tokenize"):
                call(server, operation).raise_for_status()
        model.failed = True
        ping = http.get(f"{server.url}/ping")
    assert (ping.status_code, ping.json()["error_type"]) == (503, "healthcheck")


@needs_tgi_spec
def test_replies_fit_tgis_schemas(api):
    rich = {"details": True, "do_sample": True, "top_n_tokens": 2}
    for parameters in ({}, rich, rich | {"best_of": 2}):
        assert_fits_tgi(generate(api, inputs=TEMPLATED, **parameters).json(), "GenerateResponse")
        [listed] = generate(api, "/", **parameters).json()
        assert_fits_tgi(listed, "GenerateResponse")
    for step in events_of(generate(api, "/generate_stream")) + events_of(generate(api, "/generate_stream", **rich)):
        assert_fits_tgi(step, "StreamResponse")
    assert_fits_tgi(generate(api, "/tokenize").json(), "TokenizeResponse")
    chat = {"messages": as_openai(CHAT)}
    assert_fits_tgi(http.post(f"{api.url}/chat_tokenize", json=chat).json(), "ChatTokenizeResponse")
    assert_fits_tgi(http.get(f"{api.url}/info").json(), "Info")
    assert_fits_tgi(generate(api, inputs="").json(), "ErrorResponse")
    assert_fits_tgi(http.get(f"{api.url}/v1/models").json()["data"][0], "ModelInfo")
    completion = http.post(f"{api.url}/v1/completions", json={"prompt": ["a", "b"], "max_tokens": 2})
    assert_fits_tgi(completion.json(), "CompletionFinal")
    answer = http.post(f"{api.url}/v1/chat/completions", json=chat | {"max_tokens": 2, "logprobs": True})
    assert_fits_tgi(answer.json(), "ChatCompletion")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a![](x)![](y)b)", ["a", ("x",), ("y",), "b)"]),
        ("![alt](x) ![] (y) ![](", ["![alt](x) ![] (y) ![]("]),
        ("![](![](x)", [("![](x",)]),
    ],
)
def test_images_are_found_as_tgi_finds_them(text, parts):
    [prompt] = raw_chats({"inputs": text}, 8)
    assert [p if isinstance(p, str) else p.urls for p in prompt.parts] == parts


def test_unclosed_openings_are_text():
    """There are so many that a search from each of them would never end."""
    [prompt] = raw_chats({"inputs": (text := "![](" * 1_000_000)}, 8)
    assert prompt.parts == [text]


def test_the_key_guards_every_route_but_those_of_probes_and_pages(api):
    tgi_paths = "/ /generate /generate_stream /invocations /tokenize /chat_tokenize /info".split()
    with local_api(api.engine, api_key="sesame") as server:
        for operation in ROUTES:
            is_open = operation.path in ("/health", "/ping", "/metrics")
            assert operation.needs_key != is_open
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                response = call(server, operation, headers=headers)
                assert response.status_code == (200 if is_open else 401), operation.path
                assert is_open or ("error_type" in response.json()) == (operation.path in tgi_paths)
        assert not server.service.model.requests
        for operation in ROUTES:
            response = call(server, operation, headers={"Authorization": "Bearer sesame"})
            for_retrieval = operation.path.endswith(("embeddings", "rerank", "score", "pooling"))  # not this model's
            assert response.status_code == (400 if for_retrieval else 200), operation.path
        for page in ("/", "/docs", "/openapi.json"):
            http.get(server.url + page).raise_for_status()
        assert InferenceClient(server.url, token="sesame").text_generation("Hello", max_new_tokens=1)


def test_cors(api):
    def preflight(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        response = http.options(f"{server.url}/generate", headers={"Origin": origin, **asked})
        return response.headers.get("access-control-allow-origin")

    assert preflight(api, "https://app.test") is None
    with local_api(api.engine, cors_allow_origin="https://app.test", api_key="sesame") as server:
        assert preflight(server, "https://app.test") == "https://app.test"
        assert preflight(server, "https://other.test") is None
        refused = http.post(f"{server.url}/generate", headers={"Origin": "https://app.test"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://app.test")


def test_the_payload_limit_holds_on_every_route(api):
    body = b'{"inputs": "Hello"}'.ljust(100)
    with local_api(api.engine, payload_limit=100) as server:
        assert http.post(f"{server.url}/tokenize", content=body).status_code == 200
        for path in (operation.path for operation in ROUTES if operation.example):
            for content in (body + b" ", iter([body, b" "])):  # with a length, and in chunks
                response = http.post(server.url + path, content=content)
                assert response.status_code == 413, path
                assert "--payload-limit" in response.text
