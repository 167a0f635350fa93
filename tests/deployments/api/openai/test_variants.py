"""What adapters, thinking models and the later families' videos add to the API."""

import json

import httpx
import numpy as np
import openai
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.video_utils import VideoMetadata

from deployments.cli.verify.reference import Clip
from engine.output.reasoning import ReasoningParser
from engine.types import Output
from tests.support.adapters import merged, write_adapter
from tests.support.api import LocalModel, local_api
from tests.support.chats import CHATS, as_openai, saved, user
from tests.support.checkpoints import edit_json, load, rewritten
from tests.support.http import client_of
from tests.support.videos import LOSSLESS, encoded, frames_url, panning, send, video_part


def last_prompt(api):
    return b"".join(map(api.engine.tokenizer.token_bytes, api.last_request.token_ids.tolist())).decode()


def first_logprob(reply):
    return reply.choices[0].logprobs.content[0].logprob


def test_an_adapter_is_chosen_by_model_or_adapter_id(make_engine, tiny, reference, tmp_path):
    write_adapter(tiny, tmp_path, target_modules="all-linear")
    chat = CHATS["one image"]
    plain, adapted = (float(r.logprobs(chat, [0])[0].max()) for r in (reference, merged(tiny, tmp_path)))
    with local_api(make_engine(lora_adapters=(f"mine={tmp_path}",)), model_id="base") as api:
        client = client_of(api)

        def ask(model, **extra):
            options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "extra_body": extra}
            reply = client.chat.completions.create(model=model, messages=as_openai(chat), **options)
            return reply.model, pytest.approx(first_logprob(reply), abs=2e-3)

        assert [model.id for model in client.models.list()] == ["base", "mine"]
        assert client.models.retrieve("mine").id == "mine"
        assert ask("mine") == ask("tgi", adapter_id="mine") == ("mine", adapted)
        assert ask("tgi") == ask("base") == ("base", plain)
        with pytest.raises(openai.BadRequestError, match="no adapter 'other'"):
            ask("tgi", adapter_id="other")
        with pytest.raises(openai.NotFoundError, match="no model 'mien'; there are base, mine"):
            ask("mien")
        assert client.completions.create(model="mine", prompt="Hi", max_tokens=1).model == api.last_request.adapter
        for name, status in (("mine", 200), ("other", 422)):
            body = {"inputs": "Hi", "parameters": {"adapter_id": name, "max_new_tokens": 1}}
            assert httpx.post(f"{api.url}/generate", json=body).status_code == status
        assert api.last_request.adapter == "mine"


@pytest.mark.parametrize("with_adapter", [False, True])
def test_the_model_answers_to_each_of_its_names(make_engine, tiny, tmp_path, with_adapter):
    adapters = ["mine"] if with_adapter else []
    if with_adapter:
        write_adapter(tiny, tmp_path, target_modules=["q_proj"])
    engine = make_engine(lora_adapters=tuple(f"{name}={tmp_path}" for name in adapters))
    with local_api(engine, model_id="/models/ocr/v2", served_model_name="reader,org/Reader 2") as api:
        client = client_of(api)
        assert [model.id for model in client.models.list()] == ["reader", "org/Reader 2", *adapters]
        assert client.models.retrieve("org/Reader 2").id == "org/Reader 2"
        for name in ("reader", "org/Reader 2", "/models/ocr/v2", "./ocr/v2/"):
            assert client.chat.completions.create(model=name, messages=CHATS["text"], max_tokens=1).model == "reader"
            assert api.last_request.adapter is None


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_keeps_its_own_time(make_engine, references, family):
    side = 28 if family == "qwen2_5_vl" else 32
    frames, reference = panning(30, 16 * side, 8 * side), references(family)  # the size at which the model reads them
    chosen = np.linspace(0, 29, 4).round().astype(int).tolist()
    files = [saved(PIL.Image.fromarray(frames[index]), compress_level=0) for index in chosen]
    listed = {"type": "video_url", "video_url": {"url": frames_url(files)}, "fps": 0.25}
    cases = [
        (video_part(encoded(frames, rate, **LOSSLESS), nframes=4), VideoMetadata(30, rate, frames_indices=chosen))
        for rate in (1, 25)
    ]
    found = []
    with local_api(make_engine(family)) as api:
        for part, metadata in [*cases, (listed, VideoMetadata(4, 0.25, frames_indices=[0, 1, 2, 3]))]:
            reply = send(api, part, temperature=0, logprobs=True).json()
            found.append(reply["choices"][0]["logprobs"]["content"][0]["logprob"])
            assert found[-1] == pytest.approx(
                float(reference.logprobs(user(Clip(files, metadata)), [0]).max()), abs=2e-3
            )
            assert [item["frames"] for item in reply["media"]] == [4]
    assert len(set(found)) == 3


@given(st.lists(st.sampled_from(["a", " b", "\n", "<", "</th", "ink>", "</think>", "\n\n"]), min_size=1))
def test_reasoning_is_split_the_same_way_however_it_arrives(pieces):
    reader = ReasoningParser()
    parts = [reader.push(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    before, tag, after = "".join(pieces).partition("</think>")
    assert tuple(map("".join, zip(*parts, strict=True))) == (before.rstrip("\n") if tag else before, after.lstrip("\n"))


class Scripted(LocalModel):
    async def generate(self, request, stream, record):
        self.requests.append(request)
        yield []
        for text in ["Let me", " see.\n", "</think>", "\n\n", "Blue"]:
            yield [Output(1, text, None, (), "stop" if text == "Blue" else None)]


def test_a_thinking_model_reasons_apart_unless_a_format_leaves_no_room(tiny, tmp_path):
    folder = rewritten(tiny, tmp_path / "model")
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    edit_json(folder / "chat_template.json", chat_template=template.replace("assistant\\n'", "assistant\\n<think>\\n'"))
    engine, asked = load(folder), {"model": "any", "messages": CHATS["text"]}
    with local_api(engine, Scripted(engine)) as api:
        create = client_of(api).chat.completions.create
        message = create(**asked).choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Let me see.",) * 2 + ("Blue",)
        hidden = create(**asked, extra_body={"include_reasoning": False}).choices[0].message
        assert (hidden.content, hidden.model_extra) == ("Blue", {})
        deltas = [chunk.choices[0].delta for chunk in create(**asked, stream=True)]
        assert [getattr(delta, "reasoning_content", None) for delta in deltas] == [None, "Let me", " see.", None]
        assert "".join(delta.content for delta in deltas) == "Blue"

        for field in (
            {"response_format": {"type": "json_object"}},
            {"reasoning_effort": "none"},
            {"think": False},
            {"thinking": {"type": "disabled"}},
            {"reasoning": {"enabled": False}},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            assert not hasattr(create(**asked, extra_body=field).choices[0].message, "reasoning_content")
            assert last_prompt(api).endswith("assistant\n<think>\n\n</think>\n\n")


def test_tools_add_no_system_text_that_the_template_would_not(tiny, tmp_path):
    folder = rewritten(tiny, tmp_path / "model")
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    edit_json(folder / "chat_template.json", chat_template=template.replace("messages[0].role != 'system'", "false"))
    with local_api(load(folder)) as api:
        send(api, {"type": "text", "text": "Hi"}, tools=[{"type": "function", "function": {"name": "f"}}])
        assert last_prompt(api).startswith("<|im_start|>system\n# Tools")


def test_truncation_drops_a_video_with_timestamps_whole(make_engine):
    parts = video_part(encoded(panning(4), 2, **LOSSLESS), min_pixels=1024), {"type": "text", "text": "?"}
    with local_api(make_engine("qwen3_vl")) as api:
        length, prompts = send(api, *parts).json()["usage"]["prompt_tokens"], set()
        for kept in range(10, length, 3):
            send(api, *parts, truncate_prompt_tokens=kept).raise_for_status()
            prompts.add(
                (len(api.last_request.spans), last_prompt(api).count("<0.2 seconds>"), last_prompt(api).count("s>"))
            )
    assert prompts == {(0, 0, 0), (2, 1, 2)}
