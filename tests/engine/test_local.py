import json
import weakref
from dataclasses import asdict

import pytest

from engine.errors import RequestError
from engine.local import Chat, Format, Message, Options, Tool, ToolChoice
from engine.output.events import Finish, Reasoning, Text, collect
from tests.support.agreement import assert_nothing_is_held, kv_pages
from tests.support.chats import noise, png, user
from tests.support.checkpoints import edit_json, load, rewritten
from tests.support.steering import wanting
from tests.support.tgi import http


def test_a_part_of_another_type_is_named(engine):
    with pytest.raises(RequestError, match="text, or an image file's bytes"):
        engine.request(user(noise(56, 56)))


def test_closing_frees_the_cache(make_engine):
    engine = make_engine(cuda_graphs=(1,))
    cache = weakref.ref(kv_pages(engine)[0])
    engine.close()
    assert cache() is None


def test_a_request_listed_twice(engine):
    with pytest.raises(RequestError, match="twice"):
        engine.generate([engine.request(user("Hi"))] * 2)


def test_the_engine_is_usable_after_an_interrupt(make_engine, monkeypatch):
    engine = make_engine()
    step = engine.step

    def interrupted(plan_ahead):
        step(plan_ahead)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(engine, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.chat(user("Hi"))
    assert len(engine.chat(user("Hi"), Options(max_tokens=2)).token_ids) == 2
    assert_nothing_is_held(engine)


ROLL = Tool("roll", "Roll a die.", {"type": "object", "properties": {"n": {"enum": [6, 20]}}, "required": ["n"]})


def test_a_turn_with_a_tool_is_the_servers(engine, api):
    asked = Message("user", [png(56, 56), "Roll."])
    chat, options = Chat([asked], [ROLL], ToolChoice("required", parallel=False)), Options(max_tokens=80, temperature=0)
    first = engine.chat(chat, options).answer
    [call] = first.tool_calls
    assert (first.finish.reason, call.name, json.loads(call.arguments)["n"] in (6, 20)) == ("tool_calls", "roll", True)

    messages = [Message("user", ["Roll."]), Message("assistant", [], tool_calls=[call]), Message("tool", ["4"])]
    sent = [
        {"role": "user", "content": "Roll."},
        {"role": "assistant", "content": None, "tool_calls": [{"function": call._asdict()}]},
        {"role": "tool", "content": "4"},
    ]
    body = {"messages": sent, "tools": [{"function": ROLL._asdict()}], "max_tokens": 1}
    http.post(f"{api.url}/v1/chat/completions", json=body).raise_for_status()
    ours, served = engine.request(Chat(messages, [ROLL])), api.last_request
    assert (ours.token_ids.tolist(), ours.sampling.grammar) == (served.token_ids.tolist(), served.sampling.grammar)
    assert engine.request(sent).token_ids.tolist() == engine.request(Chat(messages)).token_ids.tolist()


def test_a_stream_has_the_reasoning_and_then_the_format(tiny, tmp_path):
    folder = rewritten(tiny, tmp_path / "model")
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    edit_json(folder / "chat_template.json", chat_template=template.replace("assistant\\n'", "assistant\\n<think>\\n'"))
    engine, chat = load(folder), Chat([Message("user", ["Is it?"])], format=Format("choice", ["yes"]), thinking=True)
    with wanting(engine, "So.\n</think>\n\nno"):
        events, whole = list(engine.stream(chat)), engine.chat(chat)
    kinds = [type(event) for event in events if isinstance(event, Reasoning | Text | Finish)]
    assert list(dict.fromkeys(kinds)) == [Reasoning, Text, Finish]
    assert collect(events)[:3] == whole.answer[:3] == (whole.answer.text, "So.", [])
    assert (whole.answer.text, whole.answer.finish.reason) == ("yes", "stop")
    assert whole.text.startswith("So.\n</think>")


def test_closing_a_stream_cancels_its_request(engine):
    events = engine.stream(user("Hi"), Options(ignore_eos=True))
    next(events)
    events.close()
    assert len(engine.chat(user("Hi"), Options(max_tokens=2)).token_ids) == 2
    assert_nothing_is_held(engine)


def test_a_stream_that_is_left_at_its_end_takes_nothing_from_the_next(engine):
    options = Options(max_tokens=6, temperature=0, ignore_eos=True)
    first = engine.stream(user("Hi"), Options(max_tokens=1))
    next(first)
    second = engine.stream(user("Hi"), options)
    events = [next(second)]
    assert isinstance(list(first)[-1], Finish)
    assert collect([*events, *second]).text == engine.chat(user("Hi"), options).text


def test_a_completion_is_plain_data(engine):
    completion = engine.chat(user("Hi"), Options(max_tokens=2))
    assert completion.answer is completion.answer
    assert list(json.loads(json.dumps(asdict(completion)))) == ["prompt_tokens", "outputs"]


def test_both_ways_to_write_a_message_work_everywhere(engine):
    chats = [user("Hi"), Chat(user("Hi")), [Message("user", ["Hi"])], Chat([Message("user", "Hi")])]
    assert len({engine.request(chat).token_ids.tobytes() for chat in chats}) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": ToolChoice("roll")},
        {"format": Format("json")},
        {"tools": [Tool('"')]},
    ],
    ids=str,
)
def test_a_chat_that_makes_no_sense_is_refused(fields):
    with pytest.raises(RequestError):
        Chat(user("Hi"), **fields)
