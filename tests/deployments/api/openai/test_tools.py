"""Tool calling, through the real clients."""

import json

import jsonschema
import pytest
from huggingface_hub import InferenceClient
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from engine.output.events import Finish, collect
from engine.output.tool_calls import ToolCallParser
from tests.support.chats import A, data_url, image_part
from tests.support.http import client_of
from tests.support.steering import wanting
from tests.support.tgi import assert_fits_tgi, events_of, http, needs_tgi_spec

HI = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "say": {"type": "object", "properties": {"it": {"type": "string", "maxLength": 6}}, "required": ["it"]},
    "roll": {"type": "object", "properties": {"n": {"enum": [6, 20]}}, "required": ["n"]},
}
SAY, ROLL = TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in PARAMETERS.items()]
CALLS = [("say", {"it": '}"é\\'}), ("roll", {"n": 6})]


def written(*calls):
    lines = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{line}\n</tool_call>" for line in lines)


def post(api, **fields):
    body = {"messages": HI, "tools": TOOLS, "max_tokens": 300} | fields
    return http.post(f"{api.url}/v1/chat/completions", json=body)


def answer(api, **fields):
    """The content, the calls and the finish reason."""
    [choice] = post(api, **fields).raise_for_status().json()["choices"]
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return choice["message"]["content"], calls, choice["finish_reason"]


def last_prompt(api, reference):
    return reference.tokenizer.decode(api.last_request.token_ids)


def test_the_prompt_is_laid_out_as_qwens_template_does(api, reference):
    calls = [{"id": n, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for n, a in CALLS]
    messages = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "say", "content": "<|image_pad|>"},
        {"role": "tool", "tool_call_id": "roll", "content": [image_part(data_url(A)), {"type": "text", "text": "4"}]},
        {"role": "assistant", "content": "Again.", "tool_calls": [{"function": {"name": "roll", "arguments": {}}}]},
        {"role": "tool", "content": ""},
    ]
    post(api, messages=messages, max_tokens=1).raise_for_status()
    [span] = api.last_request.spans
    assert (
        last_prompt(api, reference)
        == f"""<|im_start|>system
You are a helpful assistant.

# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
{json.dumps(SAY)}
{json.dumps(ROLL)}
</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call><|im_end|>
<|im_start|>user
Hi<|im_end|>
<|im_start|>assistant
{written(*CALLS)}<|im_end|>
<|im_start|>user
<tool_response>
<|image_pad|>
</tool_response>
<tool_response>
<|vision_start|>{"<|image_pad|>" * span.image.num_tokens}<|vision_end|>4
</tool_response><|im_end|>
<|im_start|>assistant
Again.
{written(("roll", {}))}<|im_end|>
<|im_start|>user
<tool_response>

</tool_response><|im_end|>
<|im_start|>assistant
"""
    )


def test_tgis_spellings(api, reference):
    tool = {"type": "function", "function": {"name": "roll", "arguments": PARAMETERS["roll"]}}
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    _, [(name, arguments)], _ = answer(api, messages=messages, tools=[tool], tool_choice="roll", tool_prompt="Use it.")
    jsonschema.validate(arguments, PARAMETERS[name])
    assert last_prompt(api, reference).startswith("<|im_start|>system\nBe brief.\n\nUse it.\n\n# Tools")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"say", "roll"}),
        ({"type": "function", "function": {"name": "say"}}, {"say"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ROLL]}}, {"roll"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_random_weights_make_valid_calls(api, choice, names):
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "n": 4, "temperature": 100, "seed": 0}
    called = set()
    for reply in post(api, **fields).json()["choices"]:
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
        [call] = reply["message"]["tool_calls"]
        called.add(name := call["function"]["name"])
        jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS[name])
    assert called == names


@pytest.mark.parametrize("parameters", [None, {"type": "object", "properties": {}}])
def test_a_function_without_parameters(api, parameters):
    tool = {"function": {"name": "now", "parameters": parameters}}
    with wanting(api.engine, written(("now", {"a": 1}))):
        assert answer(api, tools=[tool], tool_choice="now") == (None, [("now", {})], "tool_calls")


def test_auto_leaves_text_alone(api):
    text = "a <tool> <|box_start|>(1,2)<|box_end|>\n<tool_"
    with wanting(api.engine, text):
        assert answer(api, skip_special_tokens=False) == (text, [], "stop")


def test_auto_corrects_a_call_once_it_begins(api):
    with wanting(api.engine, "So:\n" + written(("roll", {"n": 7}))):
        content, [(name, arguments)], reason = answer(api)
    assert (content, name, reason) == ("So:", "roll", "tool_calls")
    jsonschema.validate(arguments, PARAMETERS["roll"])


@pytest.mark.parametrize("fields", [{"parallel_tool_calls": False}, {"tool_choice": "say"}], ids=str)
def test_one_call_at_most(api, fields):
    with wanting(api.engine, written(CALLS[0], CALLS[0])):
        assert answer(api, **fields) == (None, CALLS[:1], "tool_calls")


def test_none_is_as_if_there_were_no_tools(api):
    assert answer(api, tool_choice="none", max_tokens=5) == answer(api, tools=None, max_tokens=5)


def test_with_a_format_the_answer_is_calls_or_json(api):
    form = {"response_format": {"type": "json_object"}}
    with wanting(api.engine, written(CALLS[1])):
        assert answer(api, **form) == (None, CALLS[1:], "tool_calls")
    with wanting(api.engine, '{"a":"<tool_call>"} and so on'):
        assert answer(api, **form) == ('{"a":"<tool_call>"}', [], "stop")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"max_tokens": 45}, "length"), ({"stop": "6"}, "length"), ({"stop": "</tool_call>"}, "tool_calls")],
    ids=str,
)
def test_a_call_that_is_cut_short_says_so(api, fields, reason):
    with wanting(api.engine, written(CALLS[1])):
        assert post(api, **fields).json()["choices"][0]["finish_reason"] == reason


def test_openais_accumulator_rebuilds_parallel_calls(api):
    completions = client_of(api).chat.completions
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    with (
        wanting(api.engine, "Both.\n" + written(*CALLS)),
        completions.stream(model="m", messages=HI, tools=strict, n=2) as stream,
    ):
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        choices = stream.get_final_completion().choices
    assert all(isinstance(delta.content, str) for delta in deltas)
    assert sum(bool(delta.tool_calls) for delta in deltas) > 20
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4
    for choice in choices:
        message = choice.message
        assert (message.role, message.content, choice.finish_reason) == ("assistant", "Both.", "tool_calls")
        assert [(call.function.name, call.function.parsed_arguments) for call in message.tool_calls] == CALLS


def test_langchain_streams_calls_and_sends_results_back(api, reference):
    model = ChatOpenAI(base_url=f"{api.url}/v1", api_key="-", model="m", max_retries=0).bind_tools(TOOLS)
    with wanting(api.engine, written(*CALLS)):
        first, *rest = model.stream("Hi")
    message = sum(rest, first)
    assert [(call["name"], call["args"]) for call in message.tool_calls] == CALLS
    results = [ToolMessage("done", tool_call_id=call["id"]) for call in message.tool_calls]
    with wanting(api.engine, "Ok"):
        assert model.invoke([HumanMessage("Hi"), message, *results]).content == "Ok"
    assert f"assistant\n{written(*CALLS)}<|im_end|>" in last_prompt(api, reference)


def test_hugging_faces_client_sends_its_own_reply_back(api, reference):
    client = InferenceClient(base_url=api.url, api_key="-")
    with wanting(api.engine, written(CALLS[1])):
        message = client.chat_completion(HI, tools=TOOLS, tool_choice="auto").choices[0].message
        chunks = list(
            client.chat_completion([*HI, message, {"role": "tool", "content": "4"}], tools=TOOLS, stream=True)
        )
    assert f"assistant\n{written(CALLS[1])}<|im_end|>" in last_prompt(api, reference)
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert "".join(pieces) == message.tool_calls[0].function.arguments == '{"n": 6}'


@needs_tgi_spec
def test_replies_fit_tgis_schemas(api):
    assert_fits_tgi(post(api, tool_choice="roll").json(), "ChatCompletion")
    assert_fits_tgi(post(api, tools=None, max_tokens=2, logprobs=True).json(), "ChatCompletion")
    assert_fits_tgi(events_of(post(api, tools=None, max_tokens=1, stream=True))[0], "ChatCompletionChunk")


TRICKY = st.text('{}"\\\n<>a', max_size=8) | st.just("</tool_call>") | st.just("<tool_call>")


@given(TRICKY, st.lists(st.dictionaries(TRICKY, TRICKY | st.just({"a": {}}), max_size=2), max_size=2), st.data())
def test_the_reader_does_not_depend_on_where_tokens_end(content, arguments, data):
    text = "\n".join([content, written(*(("f", a) for a in arguments))]) if arguments else content
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    parser = ToolCallParser()
    read = [parser.push(text[cuts[i - 1] : cuts[i]], last=i == len(cuts) - 1) for i in range(1, len(cuts))]
    whole = collect([*(event for events in read for event in events), Finish("stop", None)])
    assert whole.text == content
    assert [json.loads(call.arguments) for call in whole.tool_calls] == arguments


def tool_with(**function):
    return {"tools": [{"function": {"name": "f", "strict": True} | function}]}


BAD = {
    "unknown": ({"tool_choice": "fly"}, "tool_choice", "'fly'"),
    "no tools": ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tool"),
    "no name": ({"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
    "twice": ({"tools": [SAY, SAY]}, "tools", "same name"),
    "kind": ({"tools": [{"type": "custom"}]}, "tools[0].type", "'function'"),
    "name": (tool_with(name='a"b'), "tools[0].function.name", "pattern"),
    "not an object": (tool_with(parameters={"type": "array"}), "tools[0].function.parameters", "an object"),
    "keyword": (tool_with(parameters={"properties": {"a": {"not": {}}}}), "tools", '"not"'),
    "format": ({"guided_json": {"type": "text"}}, "guided_json", "Invalid type"),
    "regex": ({"guided_regex": "a"}, "guided_regex", "with tools"),
    "caller": ({"messages": [HI[0] | {"tool_calls": [SAY]}]}, "messages[0].tool_calls", "assistant"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_tools_are_refused_with_their_cause(api, case):
    fields, param, cause = BAD[case]
    response = post(api, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]
