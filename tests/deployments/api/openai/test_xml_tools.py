"""The chat format of Qwen3.5 and later, through the real client. transformers renders the expected prompts."""

import json
from contextlib import ExitStack
from functools import cache

import jsonschema
import pytest

from deployments.api.openai.chat.request import ChatRequest
from engine.errors import RequestError
from engine.prompt.builder import RequestBuilder
from engine.prompt.chat import Chat, Message
from engine.tokenizer import Tokenizer
from scripts.models.standin import TEMPLATE
from tests.support.api import local_api
from tests.support.chats import data_url, image_part, png
from tests.support.checkpoints import load
from tests.support.http import client_of
from tests.support.steering import wanting
from tests.support.tgi import http
from tests.support.xml_templates import NAMES, OURS, with_template, written, xml_template

HI, AGAIN = ({"role": "user", "content": text} for text in ("Hi", "Again"))
PICTURE = image_part(data_url(png(56, 56)))
PARAMETERS = {
    "say": {"type": "object", "properties": {"it": {"type": "string", "maxLength": 6}}, "required": ["it"]},
    "roll": {"type": "object", "properties": {"n": {"enum": [6, 20]}, "ok": {"type": "boolean"}}, "required": ["n"]},
}
SAY, ROLL = TOOLS = [
    {"function": {"strict": True, "parameters": parameters, "name": name, "description": "é <b>"}, "type": "function"}
    for name, parameters in PARAMETERS.items()
]
CALLS = [("say", {"it": "7"}), ("roll", {"ok": True, "n": 6})]


@pytest.fixture(scope="module")
def apis(tiny, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def started(name):
            folder = with_template(tiny, tmp_path_factory.mktemp("xml"), xml_template(name))
            return stack.enter_context(local_api(load(folder, max_total_tokens=4096)))

        yield started


@pytest.fixture(scope="module")
def ours(apis):
    return apis("ours")


def post(api, **fields):
    return http.post(f"{api.url}/v1/chat/completions", json={"messages": [HI], "max_tokens": 1} | fields)


def prompt_of(api, reference, **fields):
    assert (response := post(api, **fields)).status_code == 200, response.text
    return reference.tokenizer.decode(api.last_request.token_ids)


def theirs(reference, name, messages, **variables):
    text = reference.tokenizer.apply_chat_template(
        messages, chat_template=xml_template(name), tokenize=False, add_generation_prompt=True, **variables
    )
    return text.replace("<|vision_start|><|image_pad|>", "<|vision_start|>" + "<|image_pad|>" * 4)


def calling(calls, spell=lambda arguments: arguments, **fields):
    tool_calls = [{"id": n, "type": "function", "function": {"name": n, "arguments": spell(a)}} for n, a in calls]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls} | fields


def answer(api, **fields):
    """The content, the calls and the finish reason."""
    [choice] = post(api, **{"tools": TOOLS, "max_tokens": 400} | fields).raise_for_status().json()["choices"]
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return choice["message"]["content"], calls, choice["finish_reason"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "switches",
    [{}, {"enable_thinking": True, "preserve_thinking": True}, {"enable_thinking": False, "preserve_thinking": False}],
    ids=["default", "on", "off"],
)
def test_the_prompt_is_transformers_own(apis, reference, name, switches):
    odd = {"code": "a\n</think>\n<b>", "none": None, "nested": {"é": [True, None, 1.5]}}

    def chat(spell):
        return [
            {"role": "system", "content": " Be brief.\n"},
            HI,
            calling(CALLS, spell, reasoning_content="Both.", content="Wait. "),
            {"role": "tool", "tool_call_id": "say", "content": " Said.\n"},
            {"role": "tool", "tool_call_id": "roll", "content": [PICTURE, {"type": "text", "text": "4\n"}]},
            AGAIN,
            calling([("say", odd), ("roll", {})], spell, reasoning_content="Hmm."),
            {"role": "tool", "content": ""},
        ]

    expected = theirs(reference, name, chat(dict), tools=TOOLS, **switches)
    for spell in (dict, json.dumps):
        assert prompt_of(apis(name), reference, messages=chat(spell), tools=TOOLS, **switches) == expected
    without = prompt_of(apis(name), reference, messages=chat(dict), tools=TOOLS, tool_choice="none", **switches)
    assert without == theirs(reference, name, chat(dict), **switches)


@pytest.mark.parametrize("name", ["ours", "3.6"])
def test_nothing_that_is_sent_is_lost_or_taken_for_a_picture(apis, reference, name):
    pad = "<|image_pad|>"
    tool = {"type": "function", "function": {"name": "f", "description": pad, "arguments": {"title": "Old"}}}
    messages = [HI, calling([("f", {pad: pad, "b": [pad]}), ("g", '{"cut": "sho')]), {"role": "tool", "content": pad}]
    prompt = prompt_of(apis(name), reference, messages=messages, tools=[tool], tool_prompt="Use it.")
    assert prompt.count(pad) == 5
    assert not apis(name).last_request.spans
    assert all(text in prompt for text in ("Use it.", '"parameters": {"title": "Old"}', '\n{"cut": "sho\n'))


def test_a_message_is_continued_after_its_calls(ours, reference):
    prompt = prompt_of(ours, reference, messages=[HI, calling(CALLS)], continue_final_message=True)
    assert prompt.endswith(written(reference.tokenizer, "ours", "", *CALLS))


def test_the_notation_follows_from_what_the_template_does(tiny, tmp_path, engine):
    def prompt(template):
        builder = RequestBuilder(engine.spec, Tokenizer(with_template(tiny, tmp_path, template)))
        chat = ChatRequest.model_validate({"messages": [HI, calling(CALLS)], "tools": TOOLS}).as_chat(2)
        return builder.tokenize(chat, 10**6).text

    assert "<function=say>" in prompt(OURS)
    for template in ("{# <function=a> <parameter=b> #}" + TEMPLATE, OURS.replace("if tools", "if false")):
        assert '{"name": "say", "arguments": {"it": "7"}}' in prompt(template)


@pytest.mark.parametrize("name", ["ours", "3.8"])
def test_openais_accumulator_rebuilds_parallel_calls_after_reasoning(apis, reference, name):
    api, thinking = apis(name), {"enable_thinking": True}
    with (
        wanting(api.engine, "A <tool_call>?\n</think>\n\n" + written(reference.tokenizer, name, "Both.", *CALLS)),
        client_of(api).chat.completions.stream(model="m", messages=[HI], tools=TOOLS, extra_body=thinking) as stream,
    ):
        [choice] = stream.get_final_completion().choices
    message = choice.message
    assert (message.reasoning, message.content, choice.finish_reason) == ("A <tool_call>?", "Both.", "tool_calls")
    assert [(call.function.name, call.function.parsed_arguments) for call in message.tool_calls] == CALLS


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"say", "roll"}),
        ({"type": "function", "function": {"name": "say"}}, {"say"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ROLL]}}, {"roll"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_random_weights_make_valid_calls(ours, choice, names):
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "n": 4, "temperature": 100, "seed": 0}
    called = set()
    for reply in post(ours, tools=TOOLS, max_tokens=200, **fields).json()["choices"]:
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
        [call] = reply["message"]["tool_calls"]
        called.add(name := call["function"]["name"])
        jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS[name])
    assert called == names


def test_a_required_call_follows_the_reasoning_and_is_the_only_one(ours, reference):
    with wanting(ours.engine, "Hmm.\n</think>\n\n" + written(reference.tokenizer, "ours", "", CALLS[0], CALLS[0])):
        assert answer(ours, tool_choice="say", enable_thinking=True) == (None, CALLS[:1], "tool_calls")


def test_auto_leaves_text_alone_and_corrects_a_call(ours, reference):
    with wanting(ours.engine, text := "a <function=say>\n\n<tool_"):
        assert answer(ours) == (text, [], "stop")
    with wanting(ours.engine, written(reference.tokenizer, "ours", "So:", ("roll", {"n": 7}))):
        content, [(name, arguments)], reason = answer(ours)
    assert (content, name, reason) == ("So:", "roll", "tool_calls")
    jsonschema.validate(arguments, PARAMETERS["roll"])


@pytest.mark.parametrize(("stop", "reason"), [("</parameter>", "length"), ("</tool_call>", "tool_calls")])
def test_a_call_that_is_cut_short_says_so(ours, reference, stop, reason):
    with wanting(ours.engine, written(reference.tokenizer, "ours", "", CALLS[0])):
        assert post(ours, tools=TOOLS, max_tokens=200, stop=stop).json()["choices"][0]["finish_reason"] == reason


@pytest.mark.parametrize("name", ["ours", "3.8"])
def test_the_template_gets_the_nearest_effort_that_it_takes(apis, reference, name):
    for asked, given in {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh"}.items():
        expected = theirs(reference, name, [HI], reasoning_effort=given, enable_thinking=True)
        assert prompt_of(apis(name), reference, reasoning_effort=asked) == expected
        assert apis(name).last_request.sampling.thinking_budget is None


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": [{"role": "system", "content": [PICTURE]}, HI, AGAIN]}, "messages[0]", "cannot contain"),
        ({"messages": [{"role": "developer", "content": "Go."}]}, "messages[0]", "No user query"),
        ({"chat_template_kwargs": {"reasoning_effort": "high", "add_vision_id": True}}, "reasoning_effort", "effort"),
    ],
    ids=["media", "no question", "variable"],
)
@pytest.mark.parametrize("name", ["ours", "3.8"])
def test_a_refusal_names_what_is_at_fault(apis, name, fields, param, cause):
    response = post(apis(name), **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert param in error["message"]
    assert cause in error["message"]


def test_a_refused_message_is_found_wherever_it_is(tiny, tmp_path, engine):
    loop = "{% for m in messages %}"
    alternating = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Take turns.') }}{% endif %}"
    builder = RequestBuilder(
        engine.spec, Tokenizer(with_template(tiny, tmp_path, TEMPLATE.replace(loop, loop + alternating)))
    )
    for wrong in range(11):
        roles = ["assistant" if (i + (i == wrong)) % 2 else "user" for i in range(11)]
        with pytest.raises(RequestError, match=rf"refused messages\[{wrong}\]: Take turns"):
            builder.tokenize(Chat([Message(r, ["a"], where=f"messages[{i}]") for i, r in enumerate(roles)]), 10**6)
