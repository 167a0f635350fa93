"""An extra tensor in a checkpoint is ignored if it cannot affect the answer, and otherwise stops the start."""

import re
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from deployments.cli.verify.reference import Reference
from engine.errors import SetupError
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.chats import CHATS
from tests.support.checkpoints import load, rewritten, tensors_of
from tests.support.quantized import write_quantized

ATTENTION = "model.layers.0.self_attn"
CALIBRATED = (
    *("q_scale", "k_scale", "v_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
    *("k_proj.output_scale", "k_proj.output_zero_point", "k_proj.input_global_scale", "k_proj.input_scale_ub"),
)
HARMLESS = {
    **{f"{ATTENTION}.{name}": torch.full((1,), 3.0) for name in CALIBRATED},
    f"{ATTENTION}.rotary_emb.cos_cached": torch.ones(4, 16),
    f"{ATTENTION}.o_proj.bias": torch.zeros(192),
    "v_head.summary.weight": torch.ones(1, 192),
    "mtp.layers.0.mlp.up_proj.weight": torch.ones(8, 192),
}


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    """Returns the quantized folder, and a transformers model that holds its dequantized values."""

    @cache
    def make(scheme):
        stored, plain = write_quantized(scheme, tiny, tmp_path_factory.mktemp("quantized")) if scheme else (tiny, tiny)
        return stored, Reference(plain)

    return make


@pytest.mark.parametrize(
    ("scheme", "parts"),
    [
        (None, {}),
        ("fp8 by row", {"weight_zero_point": torch.zeros(192, 1)}),
        ("fp8 by tensor", {}),
        ("compressed int8", {"weight_g_idx": torch.full((192,), -1)}),
        ("awq", {"g_idx": torch.arange(192) // 64}),
    ],
)
def test_harmless_tensors_change_nothing(quantized, tmp_path, scheme, parts):
    stored, reference = quantized(scheme)
    extra = HARMLESS | {f"{ATTENTION}.q_proj.{name}": tensor for name, tensor in parts.items()}
    engine = load(rewritten(stored, tmp_path / "extra", tensors_of(stored) | extra))
    assert_batch_agrees(engine, [CHATS["text"]], reference, greedy(2))


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        (None, f"{ATTENTION}.q_proj.weight_scale"),
        (None, f"{ATTENTION}.o_proj.bias"),
        (None, f"{ATTENTION}.q_norm.weight"),
        (None, "lm_head.bias"),
        (None, f"base_model.model.{ATTENTION}.q_proj.lora_A.weight"),
        ("fp8 by row", f"{ATTENTION}.q_proj.weight_zero_point"),
        ("fp8 by row", f"{ATTENTION}.q_proj.weight_global_scale"),
        ("fp8 by row", f"{ATTENTION}.q_proj.pre_quant_scale"),
        ("compressed int8", f"{ATTENTION}.q_proj.qzeros"),
        ("awq", f"{ATTENTION}.q_proj.g_idx"),
        ("awq", "model.layers.0.mlp.act.scales"),
    ],
)
def test_a_tensor_that_would_change_the_answer_is_named(quantized, tmp_path, scheme, name):
    stored, _ = quantized(scheme)
    with pytest.raises(SetupError, match=f"does not use: {re.escape(name)}"):
        load(rewritten(stored, tmp_path / "extra", tensors_of(stored) | {name: torch.ones(192)}))


def test_the_config_may_name_the_file_of_weights(tiny, tmp_path):
    folder = rewritten(tiny, tmp_path / "model", transformers_weights="tuned.safetensors")
    tensors = tensors_of(tiny)
    tensors["model.norm.weight"] *= -1
    save_file(tensors, folder / "tuned.safetensors", {"format": "pt"})
    assert_batch_agrees(load(folder), [CHATS["text"]], Reference(folder), greedy(2))
