"""Anthropic's Messages API, through the real client. Every reply and event is checked against the client's types."""

import base64
import json
import re
from contextlib import ExitStack
from functools import cache
from typing import get_args

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from scripts.models.standin import TEMPLATE
from tests.support.api import local_api
from tests.support.chats import data_url, image_part, png
from tests.support.checkpoints import load
from tests.support.steering import wanting
from tests.support.tgi import http, scripted
from tests.support.xml_templates import with_template, written, xml_template

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
PHOTO, SCREEN = png(56, 56, 1), png(84, 56, 2)
HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"x": {"enum": [3, 40]}}, "required": ["x"], "additionalProperties": False}
CLICK, LOOK = TOOLS = [
    {"name": "click", "description": "Clicks, é.", "input_schema": SCHEMA},
    {"name": "look", "input_schema": {"type": "object", "properties": {}}},
]
FORMAT = {"format": {"type": "json_schema", "schema": SCHEMA}}
THINKS = TEMPLATE.replace("assistant\\n' }}", "assistant\\n<think>\\n' }}").replace(
    "{% if m.content is string %}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{% if m.content is string %}",
)
EVENT = pydantic.TypeAdapter(get_args(RawMessageStreamEvent)[0])


@pytest.fixture(scope="module")
def apis(tiny, tmp_path_factory):
    """By template. That of "json" thinks by default, and that of "ours" writes XML and thinks when it is asked to."""
    with ExitStack() as stack:

        @cache
        def started(name):
            template = THINKS if name == "json" else xml_template(name)
            folder = with_template(tiny, tmp_path_factory.mktemp("messages"), template)
            return stack.enter_context(local_api(load(folder, max_total_tokens=4096)))

        yield started


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def image(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def use(name, **arguments):
    return {"type": "tool_use", "id": name, "name": name, "input": arguments}


def result(name, content, **fields):
    return {"type": "tool_result", "tool_use_id": name, "content": content} | fields


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def client_of(api, **options):
    return anthropic.Anthropic(base_url=api.url, open_telemetry=False, **options or {"api_key": "unused"})


def post(api, path=PATH, **fields):
    return http.post(api.url + path, json={"model": "m", "messages": [HI], "max_tokens": 1} | fields)


def checked(kind, value):
    """With no coercion, and with no field that the client's type lacks, except our `media`."""
    validate = kind.validate_python if kind is EVENT else kind.model_validate
    validate(without_media(value), strict=True, extra="forbid")
    return value


def without_media(value):
    return {k: without_media(v) for k, v in value.items() if k != "media"} if isinstance(value, dict) else value


def named_events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = re.fullmatch(r"event: (\w+)\ndata: (.*)", frame).groups()
        events.append(checked(ErrorResponse if name == "error" else EVENT, json.loads(data)))
        assert events[-1]["type"] == name
    return events


def answer(api, wanted, **fields):
    """The content, without ids, and why it stopped. The whole reply and the client's sum of a stream must agree."""
    fields = {"max_tokens": 200, "temperature": 0} | fields
    with wanting(api.engine, wanted):
        whole = checked(Message, post(api, **fields).raise_for_status().json())
        events = named_events(post(api, stream=True, **fields))
    order = " ".join(event["type"].rpartition("_")[2] + str(event.get("index", "")) for event in events)
    blocks = "".join(f"start{i} (delta{i} )*stop{i} " for i in range(len(whole["content"])))
    assert re.fullmatch(f"start {blocks}delta stop", order)
    summed, buffers = None, {}
    for event in events:
        summed = anthropic.lib.streaming._messages.accumulate_event(
            event=EVENT.validate_python(event), current_snapshot=summed, json_bufs=buffers
        )

    def essence(message):
        content = [{key: value for key, value in block.items() if key != "id"} for block in message["content"]]
        return content, message["stop_reason"], message.get("stop_sequence"), message["usage"]["output_tokens"]

    assert essence(summed.to_dict(exclude_none=True)) == essence(whole)
    return essence(whole)[:3]


def prompt_of(api, reference, **fields):
    assert (response := post(api, **fields)).status_code == 200, response.text
    return reference.tokenizer.decode(api.last_request.token_ids)


def refusal(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    error = checked(ErrorResponse, response.json())["error"]
    assert error["type"] == kind
    return error["message"]


@pytest.mark.parametrize("template", ["json", "ours"])
def test_the_client_completes_a_streamed_tool_loop_with_a_screenshot(apis, reference, template):
    api, messages = apis(template), [said("user", text("Click it."))]
    call = json_call("click", x=40)
    calling = (
        f"On it.\n{call}"
        if template == "json"
        else written(reference.tokenizer, "ours", "On it.", ("click", {"x": 40}))
    )
    asked = {"model": "claude", "system": "Be brief.", "tools": TOOLS, "thinking": {"type": "adaptive"}}
    client = client_of(api)

    def turn(wanted):
        count = client.messages.count_tokens(messages=messages, **asked).input_tokens
        with wanting(api.engine, wanted), client.messages.stream(messages=messages, max_tokens=300, **asked) as stream:
            streamed, reply = "".join(stream.text_stream), stream.get_final_message()
        assert (
            count == len(api.last_request.token_ids) == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        )
        messages.append({"role": "assistant", "content": reply.content})
        return streamed, reply

    streamed, reply = turn(f"It is there.\n</think>\n\n{calling}")
    thought, _, used = reply.content
    assert (thought.thinking, streamed, reply.stop_reason) == ("It is there.", "On it.", "tool_use")
    assert (used.name, used.input) == ("click", {"x": 40})

    messages.append(said("user", result(used.id, [text("Clicked."), image(SCREEN)])))
    streamed, reply = turn("Good.\n</think>\n\nDone.")
    assert (streamed, reply.stop_reason) == ("Done.", "end_turn")
    prompt = reference.tokenizer.decode(api.last_request.token_ids)
    assert all(each in prompt for each in ("Be brief.", "It is there.", calling))
    assert f"<tool_response>\nClicked.<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>\n</tool_response>" in prompt
    assert len(api.last_request.spans) == 1
    api.assert_nothing_is_held()


@pytest.mark.parametrize("template", ["json", "ours", "3.8"])
def test_a_conversation_has_the_same_prompt_as_in_a_chat_completion(apis, reference, template):
    api, cached = apis(template), {"cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "Both, then.", "signature": "from another server"}
    messages = [
        said("user", image(PHOTO), text("Find it.", **cached)),
        said("assistant", thought, text("Wait."), use("click", x=3), use("look")),
        said("user", result("look", [text("Seen."), image(SCREEN)]), result("click", "Clicked.")),
    ]
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be "), text("brief.", **cached)]
    fields = {"system": system, "tools": TOOLS, "thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"}}
    assert "Both, then." in prompt_of(api, reference, messages=messages, **fields, **cached)
    ours = api.last_request

    functions = [{key.replace("input_schema", "parameters"): value for key, value in tool.items()} for tool in TOOLS]
    calls = [{"id": n, "function": {"name": n, "arguments": a}} for n, a in (("click", '{"x": 3}'), ("look", "{}"))]
    chat = [
        {"role": "system", "content": "Be brief."},
        said("user", image_part(data_url(PHOTO)), text("Find it.")),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Both, then.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "click", "content": "Clicked."},
        said("tool", text("Seen."), image_part(data_url(SCREEN))) | {"tool_call_id": "look"},
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    post(api, "/v1/chat/completions", messages=chat, tools=tools, enable_thinking=True).raise_for_status()
    theirs = api.last_request
    assert ours is not theirs
    assert ours.token_ids.tolist() == theirs.token_ids.tolist()
    assert [span.image.key for span in ours.spans] == [span.image.key for span in theirs.spans]
    assert len(ours.spans) == 2


def test_each_kind_of_block_reaches_the_prompt(api, reference, pictures):
    document = {"type": "document", "title": "Lease", "source": {"type": "text", "data": "Rent is 5."}}
    linked = {"type": "image", "source": {"type": "url", "url": f"http://{pictures[0]}/a.png"}}
    messages = [
        said("user", linked, document),
        said("assistant", {"type": "redacted_thinking", "data": "x"}, use("click", x=3)),
        said("assistant", use("look")),
        said("user", result("click", "Missed.", is_error=True), result("look", []), text("Go on.")),
        {"role": "system", "content": "Hurry."},
    ]
    prompt = prompt_of(api, reference, messages=messages)
    assert prompt.endswith(
        "<|vision_end|><document>\nLease\nRent is 5.\n</document>\n<|im_end|>\n"
        f"<|im_start|>assistant\n{json_call('click', x=3)}\n{json_call('look')}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nError: Missed.\n</tool_response>\n<tool_response>\n\n</tool_response>"
        "<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>system\nHurry.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert len(api.last_request.spans) == 1


def test_a_last_message_of_the_assistants_is_continued(api, reference):
    for begun in ("It is (", ""):
        prompt = prompt_of(api, reference, messages=[HI, {"role": "assistant", "content": begun}])
        assert prompt.endswith(f"Hi<|im_end|>\n<|im_start|>assistant\n{begun}")


def test_each_tool_choice(api):
    both = f"{json_call('look')}\n{json_call('click', x=3)}"
    look, click = ({"type": "tool_use", "name": n, "input": i} for n, i in (("look", {}), ("click", {"x": 3})))

    def given(wanted, **choice):
        return answer(api, wanted, tools=TOOLS, tool_choice=choice)[:2]

    assert given("No.", type="auto") == ([text("No.")], "end_turn")
    for kind in ("auto", "any"):
        assert given(both, type=kind) == ([look, click], "tool_use")
        assert given(both, type=kind, disable_parallel_tool_use=True) == ([look], "tool_use")
    assert given(both, type="none") == ([text(both)], "end_turn")
    assert given("No.", type="any", disable_parallel_tool_use=True)[1] == "tool_use"
    assert [block["name"] for block in given(both, type="tool", name="click")[0]] == ["click"]


def test_why_an_answer_stops(api):
    assert answer(api, "One, two. Three", stop_sequences=["Three", "."]) == ([text("One, two")], "stop_sequence", ".")
    assert answer(api, "One", stop_sequences=["."]) == ([text("One")], "end_turn", None)
    assert answer(api, "One, two. Three", max_tokens=2)[1:] == ("max_tokens", None)
    assert answer(api, "One", max_tokens=0) == ([], "max_tokens", None)

    tools = [{"name": "f", "input_schema": {"type": "object", "additionalProperties": True}}]
    call = json_call("f", a=[1], b="cut here")
    cut = [{"type": "tool_use", "name": "f", "input": {"a": [1]}}]
    length = len(api.engine.tokenizer.encode(call.partition(" here")[0]))
    assert answer(api, call, tools=tools, max_tokens=length) == (cut, "max_tokens", None)
    assert answer(api, call, tools=tools, stop_sequences=["here"]) == (cut, "stop_sequence", "here")
    with wanting(api.engine, call.replace("[1]", "1e999")):
        reply = post(api, tools=tools, max_tokens=200).json()
    assert reply["content"][0]["input"] == {"a": "1e999", "b": "cut here"}


def test_thinking_follows_the_template_unless_the_request_says(apis, reference):
    def thinks(template, **fields):
        return prompt_of(apis(template), reference, **fields).endswith("<think>\n")

    assert (thinks("json"), thinks("ours")) == (True, False)
    assert not thinks("json", thinking={"type": "disabled"})
    assert not thinks("json", chat_template_kwargs={"enable_thinking": False})
    assert not thinks("json", output_config=FORMAT)
    assert thinks("json", output_config=FORMAT | {"effort": "high"})
    assert thinks("ours", thinking={"type": "enabled", "budget_tokens": 1024})
    assert prompt_of(apis("ours"), reference, output_config={"effort": "max"}).startswith("Effort: xhigh\n")


def test_a_schema_applies_after_the_thinking(apis):
    fields = {"thinking": {"type": "adaptive"}, "output_config": FORMAT}
    (thought, reply), reason, _ = answer(apis("json"), "Not JSON.\n</think>\n\nNor this.", **fields)
    assert (thought["thinking"], reason) == ("Not JSON.", "end_turn")
    jsonschema.validate(json.loads(reply["text"]), SCHEMA)


def test_thinking_ends_at_its_budget(apis):
    api, endless = apis("json"), "one two three four five six seven eight nine ten " * 3
    thinking = {"type": "enabled", "budget_tokens": 4}
    (thought, reply), _, _ = answer(api, endless, thinking=thinking)
    assert thought["thinking"] == api.engine.tokenizer.backend.decode(api.engine.tokenizer.encode(endless)[:4]).rstrip(
        "\n"
    )
    assert reply["text"].endswith("nine ten ")
    with wanting(api.engine, endless):
        usage = post(api, thinking=thinking, max_tokens=30).json()["usage"]
    assert usage["output_tokens_details"] == {"thinking_tokens": 4}


def test_omitted_thinking_comes_back_in_its_signature(apis, reference):
    api, thinking = apis("json"), {"type": "adaptive", "display": "omitted"}
    (thought, reply), _, _ = answer(api, "A secret, é.\n</think>\n\nHello.", thinking=thinking)
    assert (thought["thinking"], reply) == ("", text("Hello."))
    assert "<think>A secret, é.</think>Hello." in prompt_of(
        api, reference, messages=[HI, said("assistant", thought, reply), HI]
    )
    damaged = thought | {"signature": thought["signature"][:-1]}
    message = refusal(post(api, messages=[HI, said("assistant", damaged), HI]))
    assert message.startswith("messages[1].content[0]: The signature is damaged.")


def test_cached_tokens_are_counted_apart_from_the_other_input(api):
    fields = {"system": "Count these words with care. " * 20, "cache_salt": "usage"}
    count = checked(MessageTokensCount, post(api, f"{COUNT}?beta=true", **fields).json())["input_tokens"]
    usage = post(api, f"{PATH}?beta=true", max_tokens=0, **fields).json()["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (count, 0, 0)
    cached = (count - 1) // api.engine.limits.page_size * api.engine.limits.page_size
    assert cached
    start, *_, end, _ = named_events(post(api, stream=True, **fields))
    for usage in (post(api, **fields).json()["usage"], start["message"]["usage"], end["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (count - cached, cached)


def test_sampling_fields_reach_the_engine(api):
    post(api, temperature=0.5, top_p=0.25, top_k=7, seed=9).raise_for_status()
    sampling = api.last_request.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.seed) == (0.5, 0.25, 7, 9)


def in_result(block):
    return {"messages": [HI, said("assistant", use("look")), said("user", result("look", [text("See"), block]))]}


PREFILLED = {"messages": [HI, {"role": "assistant", "content": "It"}], "system": "Be brief."}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
NESTED = "messages[2].content[0].content[1]"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"system": [text("A"), image(PHOTO)]}, "system[1].type: "),
        (
            {"messages": [said("user", {"type": "image", "source": {"type": "url"}})]},
            "messages[0].content[0].source.url: ",
        ),
        ({"messages": [said("user", PDF)]}, "The image at messages[0].content[0] is not a picture"),
        ({"messages": [said("user", {"type": "search_result"})]}, "messages[0].content[0]: Input tag 'search_result'"),
        ({"messages": [said("user", use("look"))]}, "messages[0].content[0] is a tool_use block"),
        (in_result({"type": "image", "source": {"type": "base64"}}), f"{NESTED}.source.data: Field required"),
        (
            in_result({"type": "image", "source": {"type": "file"}}),
            f"{NESTED}.source.type: Input should be 'base64' or 'url'",
        ),
        (in_result(image(b"not a picture")), f"at {NESTED} "),
        (in_result(image(PHOTO) | {"transformations": {"oversized_image": "error"}}), f"{NESTED}.transformations.over"),
        ({"tools": [CLICK, {"type": "web_search_20250305", "name": "web_search"}]}, "tools[1]: The type 'web_search_2"),
        ({"tools": [CLICK | {"name": 'a"b'}]}, "tools[0].name must fit"),
        ({"tools": [CLICK | {"strict": True, "input_schema": {"type": "array"}}]}, "tools[0].input_schema must"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice: name is required"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "jump"}}, "tool_choice names 'jump'"),
        ({"stop_sequences": list(map(str, range(999)))}, "stop_sequences has 999 strings"),
        ({"thinking": {"type": "enabled"}}, "thinking: budget_tokens is required"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2**40}}, "thinking.budget_tokens is 1099511627776"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "output_config.format.schema"),
        (PREFILLED | {"output_config": FORMAT}, "messages[1] begins the assistant's answer"),
        (PREFILLED | {"thinking": {"type": "enabled", "budget_tokens": 9}}, "messages[1] begins the assistant's"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management: Not supp"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs: tools is not"),
    ],
)
def test_a_refusal_names_the_place_in_this_formats_terms(api, fields, expected):
    message = refusal(post(api, **fields))
    assert expected in message
    assert not re.search("function|token_budget|continue_final_message", message)


def test_blocks_count_against_the_limits_wherever_they_are(api):
    many = [text("a")] * (api.service.settings.max_content_parts + 1)
    for path in (PATH, COUNT):
        for fields in ({"system": many}, {"messages": [said("user", result("look", many))]}):
            assert "--max-content-parts" in refusal(post(api, path, **fields))


def test_an_overflow_has_anthropics_wording_and_numbers(apis):
    api, long = apis("json"), {"system": "one two " * 3000}
    count, most = post(api, COUNT, **long).json()["input_tokens"], api.engine.limits.max_input_tokens
    assert refusal(post(api, **long)).startswith(f"prompt is too long: {count} tokens > {most} maximum")
    count = post(api, COUNT).json()["input_tokens"]
    expected = f"input length and `max_tokens` exceed context limit: {count} + 4096 > 4096, decrease"
    assert refusal(post(api, max_tokens=4096, stream=True)).startswith(expected)
    assert refusal(post(api, system="one two " * 20_000)).startswith("prompt is too long. The prompt has more than")


def test_a_failure_has_anthropics_shape_in_a_stream_too(api):
    with scripted(api, [5, None] * 3):
        assert "not finite" in refusal(post(api, max_tokens=9), 500, "api_error")
        first, *_, last = named_events(post(api, max_tokens=9, stream=True))
        assert (first["type"], last["error"]["type"]) == ("message_start", "api_error")
        with pytest.raises(anthropic.APIStatusError, match="not finite"):
            list(client_of(api).messages.create(model="m", messages=[HI], max_tokens=9, stream=True))
    api.assert_nothing_is_held()


def test_wrong_paths_and_methods_have_anthropics_shape(api):
    assert "/v1/messages/batches" in refusal(post(api, f"{PATH}/batches"), 404, "not_found_error")
    assert "GET" in refusal(http.get(api.url + COUNT), 405)
    assert "param" in post(api, "/v1/messages_of_another_kind").json()["error"]


def test_the_key_may_be_in_either_header(engine):
    with local_api(engine, api_key="sesame") as api:
        for options in ({"api_key": "sesame"}, {"auth_token": "sesame"}):
            reply = client_of(api, **options).beta.messages.create(model="m", messages=[HI], max_tokens=1)
            assert reply.id == f"msg_{reply._request_id}"
        both = {"x-api-key": "sesame", "authorization": "Bearer stale"}
        assert http.get(f"{api.url}/v1/models", headers=both).status_code == 200
        for path in (PATH, COUNT):
            for headers in ({}, {"x-api-key": "sesam"}, {"x-api-key": ""}, {"authorization": "Basic sesame"}):
                response = http.post(api.url + path, json={}, headers=headers)
                assert "x-api-key" in refusal(response, 401, "authentication_error")


def test_the_spec_has_working_examples_and_describes_every_field(api):
    spec = http.get(f"{api.url}/openapi.json").json()
    schemas = spec["components"]["schemas"]
    closed = {"components": {"schemas": {name: {"additionalProperties": False} | s for name, s in schemas.items()}}}
    for path, stream in ((COUNT, False), (PATH, False), (PATH, True)):
        described = spec["paths"][path]["post"]
        [example] = described["requestBody"]["content"]["application/json"]["schema"]["examples"]
        response = http.post(api.url + path, json=example | {"stream": stream}).raise_for_status()
        shape = described["responses"]["2XX" if stream else "200"]["content"]["application/json"]["schema"]
        for reply in named_events(response) if stream else [response.json()]:
            jsonschema.Draft202012Validator(shape | closed).validate(reply)
    names = ["MessagesRequest"]
    for name in names:  # it grows by the objects that each refers to
        names += sorted(set(re.findall(r"#/components/schemas/([\w-]+)", str(schemas[name]))) - set(names))
    assert {"ToolResultBlockParam", "FileSource"} <= set(names)
    assert [key for name in names for key, f in schemas[name]["properties"].items() if "description" not in f] == []
