"""Small random models of the later families, built and saved by transformers."""

import json
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

_TEXT: dict[str, Any] = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_QWEN3_TEXT = _TEXT | {
    "num_attention_heads": 6,
    "head_dim": 32,  # not the hidden size over the heads
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]},
}
_QWEN3_VISION = {
    "depth": 3,
    "hidden_size": 96,
    "num_heads": 4,
    "intermediate_size": 272,
    "out_hidden_size": 128,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 1],
}
_QWEN3_5_TEXT = _QWEN3_TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,  # so that a fourth shard gets none
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.5,
    },
}
_QWEN3_5_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 384,
}
_QWEN3_5_VISION = {key: value for key, value in _QWEN3_VISION.items() if "deepstack" not in key} | {"depth": 2}
FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "qwen2_5_vl": (
        _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}},
        {
            "depth": 3,
            "hidden_size": 64,
            "num_heads": 2,
            "intermediate_size": 172,
            "out_hidden_size": 128,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        },
    ),
    "qwen3_vl": (_QWEN3_TEXT, _QWEN3_VISION),
    "qwen3_vl_moe": (
        _QWEN3_TEXT
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "mlp_only_layers": [1]},
        _QWEN3_VISION,
    ),
    "qwen3_5": (_QWEN3_5_TEXT, _QWEN3_5_VISION),
    "qwen3_5_moe": (
        {key: value for key, value in _QWEN3_5_TEXT.items() if key != "intermediate_size"} | _QWEN3_5_EXPERTS,
        _QWEN3_5_VISION,
    ),
}


def write_family(family: str, out: Path, tiny: Path, **sizes: Any) -> None:
    """With the tokenizer and the template of the `tiny` stand-in. `sizes` are changes to the text model's config."""
    shutil.copytree(tiny, out, ignore=shutil.ignore_patterns("model*", "config.json"), dirs_exist_ok=True)
    ids = {key: value for key, value in json.loads((tiny / "config.json").read_text()).items() if key.endswith("_id")}
    (text, vision), ends = FAMILIES[family], {key: ids.pop(key) for key in ("bos_token_id", "eos_token_id")}
    tied, hybrid = family in ("qwen3_vl", "qwen3_5"), family.startswith("qwen3_5")
    config = AutoConfig.for_model(
        family, text_config=deepcopy(text | sizes) | ends, vision_config=dict(vision), tie_word_embeddings=tied, **ids
    )
    model, random = AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():  # the default zeros and ones would hide faults
        if name.endswith("A_log"):  # heads that remember from a few tokens to hundreds, so that a stale state shows
            parameter.data.copy_(torch.linspace(-6, -1, len(parameter)))
        elif parameter.dim() == 1:
            zero_centered = hybrid and "language_model" in name and "linear_attn" not in name
            parameter.data.normal_(0 if name.endswith("bias") or zero_centered else 1, 0.1, generator=random)
        else:
            inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            gain = 2.5 if "embed_tokens" in name or "lm_head" in name else 5 if "pos_embed" in name else 1.2
            parameter.data.normal_(0, gain / inputs**0.5, generator=random)
    model.bfloat16().save_pretrained(out)
    if hybrid:
        _add_mtp_head(out / "model.safetensors", config.text_config.layer_types.index("full_attention"), random)
    if family.startswith("qwen3"):
        images = json.loads((out / "preprocessor_config.json").read_text())
        images |= {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (out / "preprocessor_config.json").write_text(json.dumps(images))


def _add_mtp_head(path: Path, attention_layer: int, random: torch.Generator) -> None:
    """transformers has no such head, so its layer takes the names and shapes of one of the decoder's."""
    tensors = load_file(path)
    marker, width = f"language_model.layers.{attention_layer}.", _TEXT["hidden_size"]
    shapes = {f"layers.0.{n.partition(marker)[2]}": tensor.shape for n, tensor in tensors.items() if marker in n}
    shapes |= {
        f"{name}.weight": torch.Size([width]) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    shapes["fc.weight"] = torch.Size([width, 2 * width])
    for name, shape in shapes.items():
        deviation = 1.2 / shape[-1] ** 0.5 if len(shape) > 1 else 0.1
        tensors[f"mtp.{name}"] = (torch.randn(shape, generator=random) * deviation).bfloat16()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
