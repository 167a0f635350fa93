"""What the settings that change a checkpoint do to answers."""

import json
import shutil
from dataclasses import replace

import httpx
import pytest
from safetensors.torch import load_file, save_file

from deployments.cli.plan import card_bytes, make_plan
from deployments.cli.verify.reference import Reference
from deployments.replica.replica import model_name
from deployments.settings import Settings
from engine.checkpoint.overrides import with_hf_overrides
from engine.errors import RequestError, SetupError
from engine.local import Engine, EngineConfig
from engine.media.base import MediaPolicy
from engine.media.source import MediaSource
from engine.prompt.template import ChatTemplate
from engine.tokenizer import Tokenizer
from tests.support.agreement import assert_agrees, greedy
from tests.support.api import local_api
from tests.support.chats import A

TEXT = [{"role": "user", "content": "Count to three, and then explain why you have done so."}]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{{ mood }} {{ reasoning_effort }} {{ enable_thinking }}"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def post(api, route, **body):
    return httpx.post(api.url + route, json=body, trust_env=False)


@pytest.fixture(scope="module")
def text_only(tiny, tmp_path_factory):
    """Its files have neither a vision encoder nor a chat template."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("text") / "model")
    save_file({name: t for name, t in tensors(tiny).items() if "visual." not in name}, folder / "model.safetensors")
    for file in [*folder.glob("chat_template.*"), *folder.glob("model-*"), *folder.glob("*.index.json")]:
        file.unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    with pytest.raises(SetupError, match="no chat template"):
        ChatTemplate(Tokenizer(folder))
    defaults = '{"mood": "calm", "enable_thinking": false, "reasoning_effort": "low"}'
    changes = {"chat_template": TEMPLATE, "default_chat_template_kwargs": defaults, "language_model_only": True}
    with local_api(Engine(EngineConfig(str(folder), dtype="float32", **changes))) as api:
        yield api


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "calm low False"),
        ({"chat_template_kwargs": {"mood": "glad", "enable_thinking": True}}, "glad low True"),
        ({"thinking_token_budget": 5}, "calm low True"),
        ({"reasoning_effort": "high"}, "calm high True"),
    ],
)
def test_the_template_and_its_defaults_yield_to_a_request(text_only, fields, ending):
    expected = f"<|im_start|>user\n{TEXT[0]['content']}<|im_end|>{ending}"
    post(text_only, "/v1/chat/completions", messages=TEXT, max_tokens=1, **fields).raise_for_status()
    assert text_only.last_request.token_ids.tolist() == text_only.engine.tokenizer.encode(expected)
    assert post(text_only, "/chat_tokenize", messages=TEXT, **fields).json()["templated_text"] == expected


def test_media_are_refused_without_a_vision_encoder(text_only):
    refusal = post(text_only, "/v1/chat/completions", messages=PICTURE)
    assert refusal.status_code == 400
    assert "(--language-model-only), but messages[0].content[0]" in refusal.json()["error"]["message"]
    with pytest.raises(RequestError, match="language_model_only"):
        text_only.engine.request([{"role": "user", "content": [A]}])


def test_a_limit_of_no_images(engine):
    with local_api(engine, max_images=0) as api:
        assert "the limit is 0 (--max-images)" in post(api, "/v1/chat/completions", messages=PICTURE).text


@pytest.mark.parametrize(
    ("name", "overrides"), [("tiny", {"rope_scaling": YARN}), ("qwen3_5", {"text_config": {"rope_parameters": YARN}})]
)
def test_the_engine_and_the_reference_change_alike(make_engine, standin, references, name, overrides):
    template = TEMPLATE.partition("{{ mood")[0]
    engine = make_engine(name, hf_overrides=json.dumps(overrides), chat_template=template, language_model_only=True)
    assert engine.spec.text.rope_scaling.factor == 4
    assert engine.ranks.runners[0].features.split is None
    completion = engine.chat(TEXT, greedy(3))
    assert_agrees(completion, TEXT, Reference(standin(name), hf_overrides=overrides, chat_template=template))
    with pytest.raises(AssertionError):
        assert_agrees(completion, TEXT, Reference(standin(name), chat_template=template))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_of_rope_goes_where_the_config_keeps_it(key):
    own, expected = {key: {"rope_type": "default", "mrope_section": [1]}}, {key: YARN | {"mrope_section": [1]}}
    for given in ({"rope_scaling": YARN}, {"rope_parameters": YARN}):
        for overrides in (given, {"text_config": given}):
            assert with_hf_overrides(own, overrides) == expected
            assert with_hf_overrides({"text_config": own}, overrides) == {"text_config": expected}


def test_a_replica_with_other_overrides_is_another_model():
    changes = [{}, {"hf_overrides": '{"a": 1}'}, {"hf_overrides": '{"a": 2}'}, {"language_model_only": True}]
    changes += [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "bfloat16"}, {"rope_factor": 2}]
    assert len({model_name(EngineConfig("m", **change)) for change in changes}) == len(changes)


def test_the_plan_keeps_no_memory_for_vision(tiny):
    whole, text = (
        make_plan(Settings(model_id=str(tiny), language_model_only=only), card_bytes("L4")) for only in (False, True)
    )
    visual = [tensor for name, tensor in tensors(tiny).items() if "visual." in name]
    assert whole["weight_bytes"] - text["weight_bytes"] == 2 * sum(tensor.numel() for tensor in visual)
    assert text["fullest_rank"]["vision_peak_bytes"] == text["fullest_rank"]["image_cache_bytes"] == 0
    assert text["kv_cache_tokens"] > whole["kv_cache_tokens"]


@pytest.mark.parametrize("name", ["tiny", "qwen3_5"])
def test_processor_kwargs_act_as_the_checkpoints_own_settings(standin, tmp_path, name):
    folder = shutil.copytree(standin(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    images, videos = {"shortest_edge": 4096, "longest_edge": 16384}, {"shortest_edge": 4096, "longest_edge": 32768}
    kwargs = {"size": images, "videos_kwargs": {"max_pixels": 32768}}
    (folder / "video_preprocessor_config.json").write_text("{}")
    overridden = EngineConfig(str(folder), mm_processor_kwargs=json.dumps(kwargs)).read_spec().vision
    (folder / "video_preprocessor_config.json").write_text(json.dumps({"size": videos}))
    edited = EngineConfig(str(folder), min_pixels=4096).read_spec().vision
    assert overridden == replace(edited, max_pixels=16384)


def test_video_kwargs_for_a_checkpoint_without_video_settings(tiny):
    def sizes(kwargs):
        vision = EngineConfig(str(tiny), mm_processor_kwargs=json.dumps(kwargs)).read_spec().vision
        sources = (MediaSource("image", (), ""), MediaSource("frames", (), ""))
        return [source.open([A, A], vision, MediaPolicy()).num_tokens for source in sources]

    image, video = sizes({})
    assert sizes({"fps": 1}) == [image, video]
    same, smaller = sizes({"videos_kwargs": {"max_pixels": 8 * 784}})
    assert same == image
    assert smaller <= 8 < video


def test_a_bound_for_long_videos_plans_no_larger_frame(standin, tmp_path):
    folder = shutil.copytree(standin("qwen3_5"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "video_preprocessor_config.json").write_text(
        '{"size": {"shortest_edge": 4096, "longest_edge": 25165824}}'
    )
    kwargs = '{"videos_kwargs": {"size": {"longest_edge": 469762048}}}'
    own, longer = (EngineConfig(str(folder), mm_processor_kwargs=each).read_spec().vision for each in (None, kwargs))
    assert (longer.video.max_pixels, longer.largest_area) == (469762048, own.largest_area)


def test_generation_defaults(tiny):
    given = '{"temperature": 0.7, "top_k": -1, "max_new_tokens": 9, "min_p": 0.1, "presence_penalty": 0}'
    own, changed = (EngineConfig(str(tiny), override_generation_config=each).read_spec() for each in (None, given))
    assert changed.generation == replace(own.generation, temperature=0.7, top_k=0, min_p=0.1, max_tokens=9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mm_processor_kwargs": '{"do_rescale": false}'}, "do_rescale is not supported"),
        ({"mm_processor_kwargs": '{"images_kwargs": {"fps": 1}}'}, "images_kwargs.fps is not supported"),
        ({"mm_processor_kwargs": '{"max_pixels": "many"}'}, "must be a positive number"),
        ({"mm_processor_kwargs": '{"min_pixels": 9, "size": {"longest_edge": 8}}'}, "min_pixels is above max_pixels"),
        ({"mm_processor_kwargs": '{"max_pixels": 784}', "max_pixels": 1568}, "contradicts --max-pixels"),
        ({"override_generation_config": '{"presence_penalty": 1.5}'}, "send it in each request"),
        ({"override_generation_config": '{"top_p": 2}'}, "top_p is 2"),
        ({"chat_template": "a\n{% if %}"}, "not valid Jinja at line 2"),
        ({"default_chat_template_kwargs": '{"tools": []}'}, "may not set tools"),
        ({"default_chat_template_kwargs": '{"enable_thinking": "no"}'}, "must be true or false"),
        ({"default_chat_template_kwargs": '{"x": 1}', "chat_template": "{{ raise_exception('No.') }}"}, "refused.*No."),
    ],
)
def test_a_mistake_stops_the_start(tiny, changes, message):
    config = EngineConfig(str(tiny), **changes)
    with pytest.raises(SetupError, match=message):
        config.read_spec() and ChatTemplate(Tokenizer.from_config(config))
