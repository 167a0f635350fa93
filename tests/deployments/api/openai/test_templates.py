"""Every message reaches the model, with Qwen's published templates and with some that imitate their habits."""

import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.api.openai.chat.request import ChatRequest
from engine.errors import RequestError
from engine.prompt.builder import RequestBuilder
from engine.tokenizer import Tokenizer
from scripts.models.standin import TEMPLATE
from tests.support.api import local_api
from tests.support.chats import data_url, image_part, png
from tests.support.checkpoints import load
from tests.support.steering import wanting
from tests.support.tgi import events_of, http
from tests.support.xml_templates import with_template, xml_template

FOLDER = Path(__file__).parents[5] / "shared/data/checkpoints"
PUBLISHED = {
    "2": "Qwen2-VL-2B-AWQ/chat_template.json",
    "2.5": "Qwen2.5-VL-7B-Instruct/chat_template.json",
    "instruct": "Qwen3-VL-Instruct-small/chat_template.json",
    "thinking": "Qwen3-VL-30B-A3B-Thinking/chat_template.json",
    "embedding": "Qwen3-VL-Embedding-8B/chat_template.jinja",
    "3.5": "Qwen3.5-small/chat_template.jinja",
    "3.5 thinking": "templates/qwen3_5_think.jinja",
    "3.6": "templates/qwen3_6.jinja",
    "3.8": "templates/qwen3_8.jinja",
}
LOOP = "{% for m in messages %}"
LATE = "m.role == 'system' and not loop.first"
OURS = {
    "skips": TEMPLATE.replace(
        LOOP, "{% for m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    ),
    "refuses": TEMPLATE.replace(LOOP, LOOP + "{% if " + LATE + " %}{{ raise_exception('Too late.') }}{% endif %}"),
    "has no system": TEMPLATE.replace(LOOP, "{% for m in messages if m.role != 'system' %}"),
    "writes XML": xml_template("ours"),
    "reads only parts": TEMPLATE.replace("{{ m.content }}", ""),
    "thinks": TEMPLATE.replace("assistant\\n' }}", "assistant\\n<think>\\n' }}").replace(
        "{% if m.content is string %}{{ m.content }}",
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ signature }}"
        "{% if m.content is string %}{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}",
    ),
}
HI, AGAIN = ({"role": "user", "content": text} for text in ("Hi", "Again"))
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def template_named(name):
    if name in OURS:
        assert OURS[name] != TEMPLATE
        return OURS[name]
    if not (path := FOLDER / PUBLISHED[name]).exists():
        pytest.skip(f"Qwen's published template is not at {path}")
    return json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return cache(lambda name: with_template(tiny, tmp_path_factory.mktemp("template"), template_named(name)))


@pytest.fixture(scope="module")
def engines(folders):
    return cache(lambda name: load(folders(name), max_total_tokens=2048))


def post(api, **fields):
    return http.post(f"{api.url}/v1/chat/completions", json={"messages": [HI], "max_tokens": 1} | fields)


def prompt_of(engine, reference, **fields):
    with local_api(engine) as api:
        assert (response := post(api, **fields)).status_code == 200, response.text
        return reference.tokenizer.decode(api.last_request.token_ids)


def theirs(reference, name, messages, **variables):
    return reference.tokenizer.apply_chat_template(
        messages, chat_template=template_named(name), tokenize=False, add_generation_prompt=True, **variables
    )


def rendered(builder, **body):
    return builder.tokenize(ChatRequest.model_validate(body).as_chat(max_video_frames=2), 10**6).text


@st.composite
def chats(draw):
    """Messages, and the numbered words in them with the role of the turn where each belongs."""
    roles = draw(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), max_size=6))
    roles.insert(draw(st.integers(0, len(roles))), "user")
    messages, words = [], []

    def word(role):
        words.append((f"word{len(words)}.", {"developer": "system", "tool": "user"}.get(role, role)))
        return words[-1][0]

    for role in roles:
        kind = draw(st.sampled_from(["text", "parts", *(["refusal", "call"] if role == "assistant" else [])]))
        if kind == "text":
            fields = {"content": word(role)}
        elif kind == "parts":
            fields = {"content": [{"type": "text", "text": word(role)} for _ in range(2)]}
        elif kind == "refusal":
            fields = {"content": None, "refusal": word(role)}
        else:
            fields = {
                "content": word(role),
                "tool_calls": [{"function": {"name": "f", "arguments": {"a": "</think>"}}}],
            }
        messages.append({"role": role} | fields)
    return messages, words


@pytest.mark.parametrize("name", [*PUBLISHED, *OURS])
def test_every_message_is_in_the_prompt_in_its_own_role(folders, spec, name):
    tokenizer = Tokenizer(folders(name))
    builder = RequestBuilder(spec, tokenizer)

    @settings(max_examples=60)
    @given(chats(), st.sampled_from([[], [CLOCK]]), st.sampled_from([None, False, True]))
    def check(chat, tools, continued):
        messages, words = chat
        text = rendered(builder, messages=messages, tools=tools, continue_final_message=continued)
        places = [text.index(word) for word, _ in words]
        assert places == sorted(places)
        assert [text[:at].rpartition("<|im_start|>")[2].partition("\n")[0] for at in places] == [r for _, r in words]
        assert "\0" not in text
        assert text.count("<tool_response>") == sum(message["role"] == "tool" for message in messages)

    check()


def test_a_template_that_would_drop_the_history_is_refused_with_the_messages_place(tiny, tmp_path, spec):
    tokenizer = Tokenizer(with_template(tiny, tmp_path, TEMPLATE.replace(LOOP, "{% for m in messages[-1:] %}")))
    builder = RequestBuilder(spec, tokenizer)
    assert "Hi" in rendered(builder, messages=[HI])
    for first in (HI, {"role": "system", "content": "Be brief."}):
        with pytest.raises(RequestError, match=r"messages\[0\]"):
            rendered(builder, messages=[first, AGAIN])


@pytest.mark.parametrize("name", ["instruct", "skips"])
def test_a_late_system_message_is_the_turn_that_qwen2s_template_writes(engines, reference, name):
    messages = [{"role": "system", "content": "Be brief."}, HI, {"role": "system", "content": "Answer in French."}]
    expected = reference.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompt_of(engines(name), reference, messages=messages) == expected


@pytest.mark.parametrize("name", ["thinking", "thinks"])
@pytest.mark.parametrize("fields", [["reasoning_content"], ["reasoning"], ["reasoning", "reasoning_content"]], ids=str)
def test_reasoning_that_is_sent_back_reaches_the_template(engines, reference, name, fields):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "a", "content": "12:00"}
    prompt = prompt_of(engines(name), reference, messages=[HI, turn | dict.fromkeys(fields, "Ask the clock."), result])
    assert "Ask the clock." in prompt
    if name in PUBLISHED:
        assert prompt == theirs(reference, name, [HI, turn | {"reasoning_content": "Ask the clock."}, result])


def test_a_late_system_message_does_not_cost_the_reasoning_before_it(engines, reference):
    messages = [
        HI,
        {"role": "assistant", "content": "So", "reasoning": "Hmm."},
        {"role": "system", "content": "Go on."},
    ]
    assert "Hmm." in prompt_of(engines("3.6"), reference, messages=messages)


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("instruct", {"add_vision_id": True}),
        ("thinking", {"enable_thinking": True}),
        ("3.5", {"enable_thinking": True}),
        ("3.5 thinking", {"enable_thinking": False}),
        ("3.6", {"preserve_thinking": True}),
    ],
    ids=str,
)
def test_qwens_switches_work_in_both_places(engines, reference, name, switch):
    picture = {"role": "user", "content": [image_part(data_url(png(56, 56)))]}
    messages = [picture, {"role": "assistant", "content": "Noise.", "reasoning_content": "Hmm."}, AGAIN]
    expected = theirs(reference, name, messages, **switch).replace("<|image_pad|>", "<|image_pad|>" * 4)
    for fields in (switch, {"chat_template_kwargs": switch}):
        assert prompt_of(engines(name), reference, messages=messages, **fields) == expected


def test_any_variable_of_the_template_can_be_set_but_no_argument_of_the_renderer(engines, reference):
    variables = {"signature": "Mine: ", "unread": 1}
    assert prompt_of(engines("thinks"), reference, chat_template_kwargs=variables) == theirs(
        reference, "thinks", [HI], **variables
    )
    with local_api(engines("thinks")) as api:
        for name in ("chat_template", "messages", "tokenize"):
            assert name in post(api, chat_template_kwargs={name: "a"}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": None}, ""),
        ({}, ""),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"content": "No.", "refusal": None, "annotations": [], "audio": None, "function_call": None}, "No."),
    ],
    ids=str,
)
def test_the_assistant_messages_that_openais_clients_send_back(api, reference, message, text):
    post(api, messages=[HI, {"role": "assistant"} | message, AGAIN]).raise_for_status()
    plain = [HI, {"role": "assistant", "content": text}, AGAIN]
    expected = reference.tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=True)
    assert reference.tokenizer.decode(api.last_request.token_ids) == expected
    assert post(api, messages=[HI, {"role": "assistant"} | message]).status_code == 200


@pytest.mark.parametrize("name", ["thinking", "thinks"])
@pytest.mark.parametrize(
    ("thought", "reply", "fields", "content", "reason"),
    [
        ("I need no <tool_call> here.", "It is noon.", {"tools": [CLOCK]}, "It is noon.", "stop"),
        (f"Perhaps {CALL} at <|box_start|>1", CALL, {"tools": [CLOCK]}, None, "tool_calls"),
        ("Hmm.", CALL, {"tools": [CLOCK], "tool_choice": "required", "enable_thinking": True}, None, "tool_calls"),
        ("Not {", "yes", {"guided_choice": ["yes", "no"], "enable_thinking": True}, "yes", "stop"),
        ("Hmm.", '{"a":1}', {"response_format": {"type": "json_object"}, "enable_thinking": True}, '{"a":1}', "stop"),
    ],
    ids=["a tag", "a call", "required", "choice", "json"],
)
def test_a_grammar_begins_after_the_reasoning(engines, name, thought, reply, fields, content, reason):
    fields = fields | {"max_tokens": 200, "skip_special_tokens": False}
    with local_api(engines(name)) as api, wanting(api.engine, f"{thought}\n</think>\n\n{reply}"):
        [choice] = post(api, **fields).json()["choices"]
        deltas = [chunk["choices"][0]["delta"] for chunk in events_of(post(api, stream=True, **fields))]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"], choice["finish_reason"]) == (thought, content, reason)
    assert len(message.get("tool_calls", [])) == (reason == "tool_calls")
    assert "".join(delta.get("reasoning", "") for delta in deltas) == thought


@pytest.mark.parametrize("name", ["thinking", "thinks"])
@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"content": "It ends with </think> and answers."}, "It ends with </think> and answers."),
        ({"content": "Like so:\n</think>\nDone.", "reasoning": ""}, "Like so:\n</think>\nDone."),
        ({"content": "Hmm.\n</think>\nDone."}, "Done."),
    ],
)
def test_only_real_reasoning_is_cut_from_an_earlier_answer(engines, reference, name, message, shown):
    prompt = prompt_of(engines(name), reference, messages=[HI, {"role": "assistant"} | message, AGAIN])
    assert prompt.split("<|im_start|>assistant")[1].partition("<|im_end|>")[0].strip() == shown


@pytest.mark.parametrize(
    "field", [{"think": "high"}, {"reasoning": {"effort": "low"}}, {"thinking": {"type": "adaptive"}}], ids=str
)
def test_other_services_ways_to_ask_for_thinking(engines, reference, field):
    prompt = prompt_of(engines("thinks"), reference, response_format={"type": "json_object"}, **field)
    assert prompt.endswith("assistant\n<think>\n")


def test_a_picture_that_the_template_would_drop_is_named(engines):
    messages = [HI, {"role": "assistant", "content": [image_part(data_url(png(56, 56)))]}, AGAIN]
    with local_api(engines("instruct")) as api:
        assert post(api, messages=messages).json()["error"]["param"] == "messages[1].content[0]"
