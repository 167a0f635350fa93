"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, and rotary scaling, against transformers."""

import json

import pytest
import torch

from deployments.cli.verify.reference import Reference
from engine.errors import SetupError
from engine.local import EngineConfig
from scripts.models.standin_families import FAMILIES
from tests.support.agreement import (
    TOLERANCE,
    assert_16_bit_error_is_small,
    assert_agrees,
    assert_batch_agrees,
    gaps,
    greedy,
    with_graphs,
)
from tests.support.chats import CHATS, SAME_SIZE_AS_A, A, B, png, user
from tests.support.checkpoints import load, rewritten, tensors_of

VIDEO = user(B, [png(64, 96, seed) for seed in range(5)], "What moves?")


@pytest.mark.parametrize("num_shard", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_text_images_and_video_in_chunks_and_after_a_cache_hit(make_engine, references, family, num_shard):
    engine, reference = make_engine(family, num_shard=num_shard, max_batch_prefill_tokens=45), references(family)
    assert_batch_agrees(engine, [*CHATS.values(), VIDEO], reference, greedy(3))
    # The first chat shares pages that end inside image A. The second reuses A's features at other positions.
    for chat in (user(A, "And now?"), user("Look:", SAME_SIZE_AS_A, A)):
        completion = engine.chat(chat, greedy(3))
        assert_agrees(completion, chat, reference)
        assert completion.cached_tokens
    assert engine.scheduler.counts.image_hits


@pytest.mark.parametrize("family", FAMILIES)
def test_with_torch_alone_and_static_buffers(make_engine, references, family):
    engine = with_graphs(make_engine(family, attention_backend="torch", cuda_graphs=(2,)), (2,))
    assert_batch_agrees(engine, [CHATS["several images"], CHATS["text"]], references(family), greedy(3))


@pytest.mark.parametrize(
    ("family", "change"), [("qwen2_5_vl", {"window_size": 56}), ("qwen3_vl", {"deepstack_visual_indexes": [1, 2]})]
)
def test_the_comparison_notices_wrong_windows_and_levels(standin, references, tmp_path, family, change):
    vision = json.loads((standin(family) / "config.json").read_text())["vision_config"]
    wrong = load(rewritten(standin(family), tmp_path / "model", vision_config=vision | change))
    completion = wrong.chat(CHATS["one image"], greedy(2))
    assert max(gaps(completion, references(family).logprobs(CHATS["one image"], completion.token_ids))) > 10 * TOLERANCE


def test_experts_stored_either_way_round_or_one_by_one(standin, references, tmp_path):
    source, reference = standin("qwen3_vl_moe"), references("qwen3_vl_moe")
    others = {name: tensor for name, tensor in tensors_of(source).items() if "experts" not in name}
    fused = {name: tensor.data for name, tensor in reference.model.named_parameters() if "experts" in name}
    apart = {
        f"{name.rpartition('.')[0]}.{expert}.{part}_proj.weight": matrix.clone()
        for name, tensor in fused.items()
        for expert in range(len(tensor))
        for parts in [name.rpartition(".")[2].split("_")[:-1]]
        for part, matrix in zip(parts, tensor[expert].chunk(len(parts)), strict=True)
    }
    for i, experts in enumerate([fused, {name: tensor.mT for name, tensor in fused.items()}, apart]):
        engine = load(rewritten(source, tmp_path / str(i), others | experts), num_shard=2)
        assert_batch_agrees(engine, [CHATS["text"]], reference, greedy(2))


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
        {"rope_type": "yarn", "factor": 3, "attention_factor": 1.3, "beta_fast": 4, "truncate": False},
        {"rope_type": "linear", "factor": 2.5},
    ],
)
def test_rotary_scaling_from_the_config(tiny, tmp_path, scaling):
    rope = scaling | {"mrope_section": [2, 3, 3]}
    folder = rewritten(tiny, tmp_path / "model", rope_scaling=rope, max_position_embeddings=100)
    engine = load(folder)
    assert engine.limits.max_total_tokens == scaling["factor"] * scaling.get("original_max_position_embeddings", 100)
    assert_batch_agrees(engine, [CHATS["multi-turn"]], Reference(folder))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_rotary_scaling_from_flags(standin, tmp_path, family):
    text = json.loads((standin(family) / "config.json").read_text())["text_config"]
    text["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    folder = rewritten(standin(family), tmp_path / "model", text_config=text)
    engine = load(standin(family), rope_scaling="yarn", rope_factor=4)
    assert engine.limits.max_total_tokens == 8192
    assert_batch_agrees(engine, [CHATS["multi-turn"]], Reference(folder))
    assert EngineConfig(str(folder), rope_factor=2).read_spec().text.trained_length == 4096


@pytest.mark.parametrize("flag", [{"rope_scaling": "yarn"}, {"rope_factor": 2}])
def test_half_of_a_scaling_is_refused(tiny, flag):
    assert EngineConfig(str(tiny), rope_factor=1).read_spec().text.rope_scaling is None
    with pytest.raises(SetupError, match="go together"):
        EngineConfig(str(tiny), **flag).read_spec()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_16_bits_are_within_twice_the_error_of_transformers(make_engine, references, family):
    assert_16_bit_error_is_small(make_engine(family, dtype="bfloat16"), references(family))


def test_a_last_vision_block_that_overflows_float16_still_gives_an_answer(standin, tmp_path):
    tensors = tensors_of(standin("qwen2_5_vl"))
    [name] = [name for name in tensors if name.endswith("blocks.2.mlp.down_proj.weight")]
    tensors[name][0] *= 1e5
    folder, chat = rewritten(standin("qwen2_5_vl"), tmp_path / "model", tensors), CHATS["one image"]
    assert Reference(folder, torch.float16).logprobs(chat, [0]).isnan().all()
    completion = load(folder, dtype="float16").chat(chat, greedy(3))
    assert completion.token_ids == Reference(folder).generate(chat, max_tokens=3, eos_token_id=None)[0]


def test_scaling_added_by_hand_keeps_the_rest_or_is_refused(standin, tmp_path):
    source, yarn = standin("qwen3_vl"), {"rope_type": "yarn", "factor": 3.0}
    text = json.loads((source / "config.json").read_text())["text_config"]
    spec = EngineConfig(str(rewritten(source, tmp_path / "in", text_config=text | {"rope_scaling": yarn}))).read_spec()
    assert (spec.text.rope_theta, spec.text.rope_scaling.factor) == (100, 3)
    with pytest.raises(SetupError, match="Move it inside"):
        EngineConfig(str(rewritten(source, tmp_path / "beside", rope_scaling=yarn))).read_spec()
