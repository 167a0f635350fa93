"""`/v1/responses`. Every reply and event is checked against the `openai` package's types, in `respond`."""

import json
import re
from itertools import groupby

import openai
import pytest

from deployments.api.http.counts import check_counts
from deployments.settings import Settings
from engine.errors import RequestError
from scripts.models.standin import TEMPLATE
from tests.support.api import local_api
from tests.support.chats import data_url, png
from tests.support.checkpoints import load
from tests.support.http import client_of
from tests.support.responses import checked_events, json_call, post, respond
from tests.support.steering import wanting
from tests.support.tgi import http, scripted
from tests.support.xml_templates import OURS, with_template, written

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

HI = {"role": "user", "content": "Hi"}
PHOTO, SCREEN = data_url(png(600, 600)), data_url(png(84, 56))
SCHEMA = {"type": "object", "properties": {"n": {"enum": [6, 20]}}, "required": ["n"], "additionalProperties": False}
FUNCTIONS = [
    {"name": "roll", "description": "Roll a die.", "parameters": SCHEMA, "strict": True},
    {"name": "look", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}},
]
TOOLS = [{"type": "function"} | function for function in FUNCTIONS]
LOOK = {"type": "function", "name": "look"}
FORMAT = {"format": {"type": "json_schema", "name": "die", "schema": SCHEMA}}
THINK = {"reasoning": {"effort": "low"}}
SHOWS_REASONING = TEMPLATE.replace(
    "{% if m.content is string %}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{% if m.content is string %}",
)


def serving(template, tiny, tmp_path_factory):
    folder = with_template(tiny, tmp_path_factory.mktemp("responses"), template)
    return local_api(load(folder, max_total_tokens=4096))


@pytest.fixture(scope="module")
def xml(tiny, tmp_path_factory):
    """Its model thinks when it is asked to, and writes calls in the XML notation."""
    with serving("{{ preserve_thinking | default('') }}" + OURS, tiny, tmp_path_factory) as api:
        yield api


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    with serving(SHOWS_REASONING, tiny, tmp_path_factory) as api:
        yield api


def text(words, kind="input_text"):
    return {"type": kind, "text": words}


def image(url, **fields):
    return {"type": "input_image", "image_url": url} | fields


def thought(words):
    return {"type": "reasoning", "id": "rs_1", "summary": [], "content": [text(words, "reasoning_text")]}


def call(name, arguments="{}"):
    return {"type": "function_call", "call_id": name, "name": name, "arguments": arguments}


def result(name, output):
    return {"type": "function_call_output", "call_id": name, "output": output}


def said(words, **fields):
    return {"type": "message", "role": "assistant", "content": [text(words, "output_text")]} | fields


def chat_call(name, arguments="{}"):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def contents(response):
    return [
        (item["name"], json.loads(item["arguments"])) if "name" in item else (item["type"], item["content"][0]["text"])
        for item in response["output"]
    ]


def prompt_of(api):
    return b"".join(map(api.engine.tokenizer.token_bytes, api.last_request.token_ids.tolist())).decode()


def chat_completion(api, **fields):
    return http.post(f"{api.url}/v1/chat/completions", json={"max_tokens": 1} | fields).raise_for_status().json()


def assert_same_prompt(api, ours, chats):
    respond(api, max_output_tokens=1, **ours)
    first, prompt = api.last_request, prompt_of(api)
    chat_completion(api, **chats)
    assert prompt == prompt_of(api)
    assert first.token_ids.tolist() == api.last_request.token_ids.tolist()
    assert [span.image.key for span in first.spans] == [span.image.key for span in api.last_request.spans]


@pytest.mark.parametrize("notation", ["plain", "xml"])
def test_a_conversation_has_the_prompt_of_a_chat_completion(request, notation):
    api = request.getfixturevalue(notation)
    items = [
        {"role": "developer", "content": "No jokes."},
        {"role": "user", "content": [image(PHOTO, detail="low", max_pixels=10**6), text("What now?")]},
        thought("I need both."),
        said("Wait."),
        call("roll", '{"n": 6}'),
        call("look"),
        result("look", [text("The screen:"), image(SCREEN)]),
        result("roll", "4"),
    ]
    photo = {"type": "image_url", "image_url": {"url": PHOTO, "detail": "low"}, "max_pixels": 10**6}
    calls = [chat_call("roll", '{"n": 6}'), chat_call("look")]
    screen = [text("The screen:", "text"), {"type": "image_url", "image_url": {"url": SCREEN}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        items[0],
        {"role": "user", "content": [photo, text("What now?", "text")]},
        {"role": "assistant", "reasoning_content": "I need both.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "roll", "content": "4"},
        {"role": "tool", "tool_call_id": "look", "content": screen},
    ]
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    ours = {"instructions": "Be brief.", "input": items, "tools": TOOLS}
    assert_same_prompt(api, ours, {"messages": messages, "tools": tools})
    assert all(words in prompt_of(api) for words in ("I need both.", "Roll a die.", "No jokes."))
    assert [span.image.num_tokens for span in api.last_request.spans] == [18 * 18, 3 * 2]


@pytest.mark.parametrize(
    ("items", "turns"),
    [
        ([call("look"), said("A")], [{"content": "A", "tool_calls": [chat_call("look")]}]),
        ([said("A"), said("B")], [{"content": "A"}, {"content": "B"}]),
        ([said("A"), thought("T"), said("B")], [{"content": "A"}, {"content": "B", "reasoning": "T"}]),
        ([thought("S"), thought("T"), said("B")], [{"content": "B", "reasoning": "S\n\nT"}]),
        ([{"type": "reasoning", "summary": [text("T", "summary_text")]}], [{"reasoning": "T"}]),
        ([{"type": "reasoning", "id": "rs_1", "summary": []}], []),
    ],
)
def test_the_assistants_items_are_grouped_into_turns(xml, items, turns):
    messages = [HI, *({"role": "assistant"} | turn for turn in turns), HI]
    assert_same_prompt(xml, {"input": [HI, *items, HI]}, {"messages": messages})


def test_a_video_is_read_as_in_a_chat_completion(plain):
    frames = ",".join(data_url(png(56, 56, seed)).partition(",")[2] for seed in range(4))
    messages = [{"role": "user", "content": [{"type": "video_url", "video_url": f"data:video/png;base64,{frames}"}]}]
    loading = {"media_io_kwargs": {"video": {"num_frames": 2}}}
    assert_same_prompt(plain, {"input": messages} | loading, {"messages": messages} | loading)
    assert len(plain.last_request.spans) == 1


@pytest.mark.parametrize("status", ["completed", "incomplete"])
def test_only_an_unfinished_message_is_continued(plain, status):
    respond(plain, input=[HI, said("Once upon", status=status)], max_output_tokens=1)
    assert prompt_of(plain).endswith("Once upon" if status == "incomplete" else "<|im_start|>assistant\n")


def test_reasoning_options_reach_the_template(xml):
    switches = {"reasoning_effort": "medium", "preserve_thinking": True}
    ours = {"reasoning": {"effort": "medium", "context": "all_turns", "summary": "auto"}}
    assert_same_prompt(xml, ours, {"messages": [HI]} | switches)
    assert prompt_of(xml).startswith("TrueEffort: medium")


@both_ways
def test_a_sampled_answer_is_that_of_a_chat_completion(plain, stream):
    options = {
        "temperature": 1.5,
        "top_p": 0.9,
        "seed": 3,
        "top_logprobs": 2,
        "logit_bias": dict.fromkeys(range(26), 12),
    }
    [choice] = chat_completion(plain, messages=[HI], max_tokens=6, logprobs=True, **options)["choices"]
    response = respond(plain, stream, max_output_tokens=6, include=["message.output_text.logprobs"], **options)
    [part] = response["output"][0]["content"]
    assert part["text"] == choice["message"]["content"]
    for ours, theirs in zip(part["logprobs"], choice["logprobs"]["content"], strict=True):
        for one, other in zip([ours, *ours["top_logprobs"]], [theirs, *theirs["top_logprobs"]], strict=True):
            assert (one["bytes"], one["logprob"]) == (other["bytes"], pytest.approx(other["logprob"], abs=1e-4))
    assert (response["temperature"], response["top_p"]) == (1.5, 0.9)


def test_the_events_of_reasoning_text_and_calls(xml, reference):
    calls = [("roll", {"n": 6}), ("look", {})]
    with wanting(xml.engine, "Hmm.\n</think>\n\n" + written(reference.tokenizer, "ours", "Both.", *calls)):
        events = checked_events(post(xml, stream=True, tools=TOOLS, **THINK))
        whole = respond(xml, tools=TOOLS, **THINK)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)] == [
        "created",
        "in_progress",
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]
    for response in (whole, events[-1]["response"]):
        assert contents(response) == [("reasoning", "Hmm."), ("message", "Both."), *calls]
        assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}


@both_ways
def test_logprobs_are_those_of_the_messages_own_tokens(xml, reference, stream):
    with wanting(xml.engine, "Hmm.\n</think>\n\n" + written(reference.tokenizer, "ours", "東京 <b>", ("look", {}))):
        response = respond(xml, stream, tools=TOOLS, include=["message.output_text.logprobs"], **THINK)
    [part] = response["output"][1]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == part["text"] == "東京 <b>"


@both_ways
def test_usage(xml, stream):
    question, thinking = f"A question that fills some pages of the cache, {stream}. " * 3, "Let me see.\n"
    with wanting(xml.engine, answer := thinking + "</think>\n\nYes."):
        respond(xml, input=question, **THINK)
        usage = respond(xml, stream, input=question, **THINK)["usage"]
    encode, prompt, page = xml.engine.tokenizer.encode, len(xml.last_request.token_ids), xml.engine.limits.page_size
    assert (usage["input_tokens"], usage["output_tokens"]) == (prompt, len(encode(answer)) + 1)
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] == (prompt - 1) // page * page > 0
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(encode(thinking))


@both_ways
def test_an_answer_that_is_cut_short_is_incomplete(plain, stream):
    with wanting(plain.engine, "So:\n" + (wanted := json_call("roll", {"n": 6}))):
        length = len(plain.engine.tokenizer.encode("So:\n" + wanted.partition("6")[0]))
        response = respond(plain, stream, tools=TOOLS, max_output_tokens=length)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_an_empty_answer_has_a_message(plain):
    with wanting(plain.engine, ""):
        assert contents(respond(plain, True)) == [("message", "")]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "auto"}, ["roll", "roll"]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ["roll"]),
        ({"tool_choice": LOOK}, ["look"]),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [LOOK]}, "parallel_tool_calls": False},
            ["look"],
        ),
        ({"tool_choice": "none"}, ["message"]),
    ],
)
def test_tool_choice(plain, fields, names):
    with wanting(plain.engine, "\n".join([json_call("roll", {"n": 6})] * 2)):
        response = respond(plain, tools=TOOLS, temperature=0, **fields)
    assert [item.get("name", item["type"]) for item in response["output"]] == names
    assert response["tool_choice"] == fields["tool_choice"]


@pytest.mark.parametrize("choice", ["required", {"type": "allowed_tools", "mode": "required", "tools": [LOOK]}])
def test_a_required_call_overrules_text(plain, choice):
    with wanting(plain.engine, "No."):
        response = respond(plain, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert [item["type"] for item in response["output"]] == ["function_call"]


def test_a_schema_follows_the_reasoning_only_if_that_is_asked_for(xml):
    with wanting(xml.engine, 'Not {.\n</think>\n\n{"n": 20}'):
        [reasoning, (_, answer)] = contents(respond(xml, text=FORMAT, **THINK))
        assert (reasoning, json.loads(answer)) == (("reasoning", "Not {."), {"n": 20})
        assert contents(respond(xml, text=FORMAT, include_reasoning=False, **THINK)) == [("message", answer)]
        for fields in ({}, {"reasoning": {"effort": "none"}}):
            [(_, answer)] = contents(respond(xml, text=FORMAT, **fields))
            assert json.loads(answer) in ({"n": 6}, {"n": 20})


def test_json_mode(plain):
    with wanting(plain.engine, '["a": 1}'):
        [(_, answer)] = contents(respond(plain, text={"format": {"type": "json_object"}}, max_output_tokens=3))
    assert answer.startswith("{")


def test_the_thought_is_closed_at_its_budget(xml):
    with wanting(xml.engine, "I could go on for ever. " * 4):
        response = respond(xml, thinking_token_budget=5, max_output_tokens=24)
    [(_, reasoning), (kind, _)] = contents(response)
    assert (len(xml.engine.tokenizer.encode(reasoning)), kind) == (5, "message")


def test_the_reply_repeats_the_request_but_stores_nothing(plain):
    sent = {"instructions": "Be brief.", "metadata": {"run": "\u2028"}, "max_output_tokens": 1, "text": FORMAT}
    response = respond(plain, input=[{"role": "user", "content": [image(SCREEN)]}], store=True, tools=TOOLS, **sent)
    assert {name: response[name] for name in sent} == sent
    assert (response["store"], response["tools"][0], response["media"][0]["width"]) == (False, TOOLS[0], 84)


def test_a_stream_that_fails_says_so(plain):
    tokens = [*plain.engine.tokenizer.encode("So far"), None]
    with scripted(plain, tokens):
        *_, error, failed = checked_events(post(plain, stream=True))
    assert (error["type"], error["code"], failed["type"]) == ("error", "server_error", "response.failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": error["message"]}
    assert contents(failed["response"]) == [("message", "So far")]
    with scripted(plain, tokens), pytest.raises(openai.APIError, match="not finite"):
        list(client_of(plain).responses.create(model="m", input="Hi", stream=True))
    with scripted(plain, tokens):
        assert post(plain).status_code == 500
    plain.assert_nothing_is_held()


def test_a_client_that_leaves_frees_everything(plain):
    with client_of(plain).responses.create(
        model="m", input="Hi", stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
    plain.assert_nothing_is_held()


def user(*parts):
    return {"input": [HI, said("Yes?"), {"role": "user", "content": list(parts)}]}


REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
    ({"background": True}, "background", "stores nothing"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores nothing"),
    ({"input": [HI, {"type": "item_reference", "id": "msg_1"}]}, "input[1].id", "stores nothing"),
    ({"input": [HI, {"id": "msg_1"}]}, "input[1].id", "stores nothing"),
    (user({"type": "input_image", "file_id": "file_1"}), "input[2].content[0].file_id", "stores nothing"),
    ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools[2].type", "no built-in tools"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "no built-in tools"),
    ({"input": [HI, {"type": "computer_call_output"}]}, "input[1].type", "no built-in tools"),
    ({"input": [{"type": "reasoning", "encrypted_content": "a"}, HI]}, "input[0].encrypted_content", "read it"),
    (
        {"input": [{"type": "reasoning", "content": [{"type": "reasoning_text"}]}]},
        "input[0].content[0].text",
        "required",
    ),
    ({"input": [{"type": "reasoning", "summary": []}]}, "input", "at least one"),
    ({"input": []}, "input", "at least 1"),
    ({"input": [HI | {"role": "tool"}]}, "input[0].role", "assistant"),
    (user(image(SCREEN, detail="fine")), "input[2].content[0].detail", "low"),
    (user(image("data:image/png;base64,AAAA")), "input[2].content[0]", "image"),
    ({"input": [HI, call("look"), result("look", [text("a"), image("data:,")])]}, "input[2].output[1]", "image"),
    ({"input": [HI, result("look", [{"type": "input_text"}])]}, "input[1].output[0].text", "required"),
    ({"tools": [{"type": "function", "name": 'a"b'}]}, "tools[0].name", "pattern"),
    ({"tools": [TOOLS[0] | {"parameters": {"type": "string"}}]}, "tools[0].parameters", "object"),
    ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice.name", "required"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "fly"}}, "tool_choice", "fly"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema", "required"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format.schema", ""),
    ({"text": FORMAT, "structured_outputs": {"regex": "a"}}, "structured_outputs.regex", "text.format"),
    ({"text": {"verbosity": "low"}}, "text.verbosity", "Not supported"),
    ({"truncation": "auto"}, "truncation", "Not supported"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "Use reasoning.effort"),
    ({"max_output_tokens": 4096}, "max_output_tokens", "maximum context length"),
    ({"prompt_logprobs": 0}, "prompt_logprobs", "Not supported"),
    ({"n": 2}, "n", "1"),
]


@pytest.mark.parametrize(("fields", "param", "cause"), REFUSALS, ids=[param for _, param, _ in REFUSALS])
def test_a_refusal_names_its_place_in_this_format(plain, fields, param, cause):
    reply = post(plain, stream=True, **fields)
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert error["param"] == param, error
    assert param in error["message"] or param == "input"
    assert cause in error["message"]


def test_an_overflow_keeps_its_code(plain):
    error = post(plain, input="7 " * 5000).json()["error"]
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")


def test_a_tool_that_cannot_be_repeated_as_json_is_refused(plain):
    body = {"input": "Hi", "tools": [{"name": "f", "parameters": {"default": float("nan")}}], "tool_choice": "none"}
    assert http.post(f"{plain.url}/v1/responses", content=json.dumps(body)).status_code == 400


FEW = {"max_messages": 4, "max_content_parts": 6, "max_tools": 2}


@pytest.mark.parametrize(
    ("body_of", "most", "flag"),
    [
        (lambda n: {"input": [HI, call("a"), thought("T"), *[result("a", "")] * (n - 1)]}, 4, "--max-messages"),
        (
            lambda n: {"input": [HI | {"content": [text("a")] * 3}, result("a", [text("a")] * (n - 3))]},
            6,
            "--max-content-parts",
        ),
        (lambda n: {"input": [thought("T"), *[call("a")] * (n - 2)]}, 6, "--max-content-parts"),
        (lambda n: {"tool_choice": {"type": "allowed_tools", "tools": TOOLS[:1] * n}}, 2, "--max-tools"),
        (lambda n: {"system": [text("a", "text")] * n}, 6, "--max-content-parts"),
        (lambda n: {"messages": [{"content": [{"content": [text("a", "text")] * (n - 1)}]}]}, 6, "--max-content-parts"),
    ],
)
def test_items_and_nested_parts_are_counted(body_of, most, flag):
    check_counts(body_of(most), Settings(**FEW))
    with pytest.raises(RequestError, match=flag):
        check_counts(body_of(most + 1), Settings(**FEW))


def test_the_inputs_of_an_embedding_are_not_messages():
    check_counts({"input": ["a", 7, {"content": [text("a", "text")]}] * 7}, Settings(**FEW))


def test_the_example_works_and_every_field_has_a_description(plain):
    spec = http.get(f"{plain.url}/openapi.json").json()
    [example] = spec["paths"]["/v1/responses"]["post"]["requestBody"]["content"]["application/json"]["schema"][
        "examples"
    ]
    assert respond(plain, **example)["output"]
    schemas, names = spec["components"]["schemas"], ["ResponseRequest"]
    for name in names:  # it grows by the objects that each refers to
        names += sorted(set(re.findall(r"#/components/schemas/([\w-]+)", str(schemas[name]))) - set(names))
    assert {"InputImage", "FunctionTool", "ReasoningItem", "ResponseToolChoice"} <= set(names)
    fields = {f"{name}.{key}": field for name in names for key, field in schemas[name].get("properties", {}).items()}
    assert [name for name, field in fields.items() if not field.get("description")] == []
