"""Small random models of the later families, built and saved by transformers."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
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
}


def write_family(family: str, out: Path, tiny: Path) -> None:
    """With the tokenizer and the template of the `tiny` stand-in."""
    shutil.copytree(tiny, out, ignore=shutil.ignore_patterns("model*", "config.json"), dirs_exist_ok=True)
    ids = {key: value for key, value in json.loads((tiny / "config.json").read_text()).items() if key.endswith("_id")}
    (text, vision), ends = FAMILIES[family], {key: ids.pop(key) for key in ("bos_token_id", "eos_token_id")}
    config = AutoConfig.for_model(
        family, text_config=text | ends, vision_config=dict(vision), tie_word_embeddings=family == "qwen3_vl", **ids
    )
    model, random = AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():  # the default zeros and ones would hide faults
        if parameter.dim() == 1:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.1, generator=random)
        else:
            inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            gain = 2.5 if "embed_tokens" in name or "lm_head" in name else 5 if "pos_embed" in name else 1.2
            parameter.data.normal_(0, gain / inputs**0.5, generator=random)
    model.bfloat16().save_pretrained(out)
    if family.startswith("qwen3"):
        images = json.loads((out / "preprocessor_config.json").read_text())
        images |= {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (out / "preprocessor_config.json").write_text(json.dumps(images))
