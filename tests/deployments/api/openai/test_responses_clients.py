"""Real clients of `/v1/responses`, on their defaults. Each streams a tool loop with a screenshot in the result."""

import asyncio

import pydantic
import pytest

from tests.support.api import local_api
from tests.support.chats import data_url, png
from tests.support.checkpoints import load
from tests.support.http import client_of
from tests.support.responses import answering, json_call
from tests.support.xml_templates import OURS, with_template, written

SCREEN = png(84, 56)
QUESTION, THOUGHT, ANSWER = "What is on the screen?", "I should look.", "A login form."


class Screenshot(pydantic.BaseModel):
    monitor: int


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    """Like Qwen3.5's larger models, it thinks unless it is told not to."""
    template = OURS.replace("if enable_thinking", "if enable_thinking | default(true)")
    folder = with_template(tiny, tmp_path_factory.mktemp("thinker"), template)
    with local_api(load(folder, max_total_tokens=4096), api_key="-") as api:
        yield api


@pytest.fixture
def loop(request, reference, monkeypatch):
    """A server whose model calls `screenshot` and then answers. Its last prompt must hold the first turn."""
    thinks = getattr(request, "param", True)
    api = request.getfixturevalue("thinker" if thinks else "api")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{api.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "-")
    first, second = json_call("screenshot", {"monitor": 2}), ANSWER
    if thinks:
        first = f"{THOUGHT}\n</think>\n\n" + written(reference.tokenizer, "ours", "", ("screenshot", {"monitor": 2}))
        second = f"I see.\n</think>\n\n{ANSWER}"
    with answering(api, first, second):
        yield api
    prompt = reference.tokenizer.decode(api.last_request.token_ids)
    assert (
        f"{first}<|im_end|>\n<|im_start|>user\n<tool_response>\n<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>"
        in prompt
    )
    assert len(api.last_request.spans) == 1


@pytest.mark.parametrize("loop", [False, True], ids=["JSON calls", "XML calls and reasoning"], indirect=True)
def test_openai(loop):
    parameters = Screenshot.model_json_schema() | {"additionalProperties": False}
    tools = [{"type": "function", "name": "screenshot", "parameters": parameters, "strict": True}]
    responses, items = client_of(loop).responses, [{"role": "user", "content": QUESTION}]
    with responses.stream(model="qwen", input=items, tools=tools) as stream:
        *_, call = output = stream.get_final_response().output
    assert call.parsed_arguments == {"monitor": 2}
    screenshot = {"type": "input_image", "image_url": data_url(SCREEN), "detail": "auto"}
    items += [*output, {"type": "function_call_output", "call_id": call.call_id, "output": [screenshot]}]
    with responses.stream(model="qwen", input=items, tools=tools) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == snapshots[-1] == ANSWER


def test_openai_parses_a_schema(thinker):
    responses, request = client_of(thinker).responses, {"model": "qwen", "input": "Which?", "text_format": Screenshot}
    with answering(thinker, '{"monitor": 1}', f'{THOUGHT}\n</think>\n\n{{"monitor": 2}}'):
        assert responses.parse(**request).output_parsed == Screenshot(monitor=1)
        with responses.stream(reasoning={"effort": "high"}, **request) as stream:
            assert stream.get_final_response().output_parsed == Screenshot(monitor=2)


def test_the_agents_sdk(loop, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents  # here, since it takes seconds

    agents.set_trace_processors([])
    monitors = []

    @agents.function_tool
    def screenshot(monitor: int) -> agents.ToolOutputImage:
        """Look at a monitor."""
        monitors.append(monitor)
        return agents.ToolOutputImage(image_url=data_url(SCREEN))

    async def run():
        agent = agents.Agent(name="Operator", instructions="Use the screen.", model="qwen", tools=[screenshot])
        result = agents.Runner.run_streamed(agent, QUESTION)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return "".join(
            event.delta for event in events if event.type == "response.output_text.delta"
        ), result.final_output

    assert (asyncio.run(run()), monitors) == ((ANSWER, ANSWER), [2])


def test_pydantic_ai(loop):
    from pydantic_ai import Agent, BinaryContent  # here, since it takes seconds

    agent, monitors = Agent("openai:qwen", instructions="Use the screen."), []
    assert type(agent.model).__name__ == "OpenAIResponsesModel"

    @agent.tool_plain
    def screenshot(monitor: int) -> BinaryContent:
        """Look at a monitor."""
        monitors.append(monitor)
        return BinaryContent(SCREEN, media_type="image/png")

    async def run():
        async with agent.run_stream(QUESTION) as result:
            return "".join([delta async for delta in result.stream_text(delta=True)])

    assert (asyncio.run(run()), monitors) == (ANSWER, [2])
