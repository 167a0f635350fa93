"""A stand-in with random weights in the exact shape and layout of Qwen3.5-0.8B, for benchmarks."""

import json
import math
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

TEXT: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (3 * ["linear_attention"] + ["full_attention"]) * 6,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "mamba_ssm_dtype": "float32",
}
VISION: dict[str, Any] = {
    "model_type": "qwen3_5",
    "depth": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_heads": 12,
    "out_hidden_size": 1024,
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [],
}
_PIXELS = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# Renders a chat that ends with a user's turn as the published template does. It knows nothing of tools.
TEMPLATE = (
    "{% for m in messages %}{% set content %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' or 'image' in p or 'image_url' in p %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif p.type == 'video' or 'video' in p %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif 'text' in p %}{{ p.text }}{% endif %}{% endfor %}{% endif %}{% endset %}"
    "{% set said = content.split('</think>')[-1] if m.role == 'assistant' else content %}"
    "{{ '<|im_start|>' ~ m.role ~ '\\n' ~ said | trim ~ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if not (enable_thinking is defined and enable_thinking) %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def write_qwen3_5(out: Path, tokenizer: Tokenizer, seed: int) -> None:
    """The tokenizer must already have Qwen2-VL's special tokens. Its ids are not the published ones."""
    tokenizer.add_tokens(["<think>", "</think>"])
    ids = {token.content.strip("<|>"): i for i, token in tokenizer.get_added_tokens_decoder().items()}
    config = model_config(ids)
    random = torch.Generator().manual_seed(seed)
    weights = {name: _random(name, shape, random).bfloat16() for name, shape in tensor_shapes(config).items()}
    weights["model.language_model.embed_tokens.weight"][tokenizer.get_vocab_size() :] = 0  # padding is never likely

    out.mkdir(parents=True, exist_ok=True)
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_text(TEMPLATE)
    files = {
        "config.json": config,
        "preprocessor_config.json": _PIXELS
        | {"image_processor_type": "Qwen2VLImageProcessorFast", "size": _area(2**16, 2**24)},
        "video_preprocessor_config.json": _PIXELS
        | {"video_processor_type": "Qwen3VLVideoProcessor", "size": _area(2**12, 3 * 2**23)},
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "bos_token": None,
            "unk_token": None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "model_max_length": TEXT["max_position_embeddings"],
        },
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=2) + "\n")


def model_config(ids: dict[str, int]) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "image_token_id": ids["image_pad"],
        "video_token_id": ids["video_pad"],
        "vision_start_token_id": ids["vision_start"],
        "vision_end_token_id": ids["vision_end"],
        "tie_word_embeddings": True,
        "text_config": TEXT | {"eos_token_id": ids["endoftext"]},
        "vision_config": VISION,
    }


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors of transformers' model, and those of the MTP head, which transformers does not build."""
    from transformers import AutoConfig, AutoModelForImageTextToText  # slow to import, and other shapes do without

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**deepcopy(config)))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    hidden, attention_layer = TEXT["hidden_size"], model.model.language_model.layers[-1]
    shapes |= {f"mtp.layers.0.{name}": tuple(tensor.shape) for name, tensor in attention_layer.named_parameters()}
    shapes |= {f"mtp.{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    return shapes | {"mtp.fc.weight": (hidden, 2 * hidden)}


def _random(name: str, shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    values = torch.empty(shape)
    # These two are drawn as Mamba's are before training, so a head remembers from one token to about a thousand.
    if name.endswith("A_log"):
        return values.uniform_(1, 16, generator=random).log()
    if name.endswith("dt_bias"):
        return values.uniform_(math.log(1e-3), math.log(0.1), generator=random).exp().expm1().log()
    if len(shape) == 1:  # the decoder's norms multiply by 1 + w, except the gated one
        plain_norm = name.endswith("weight") and ("visual" in name or "linear_attn" in name)
        return values.normal_(float(plain_norm), 0.1, generator=random)
    adds_to_residual = name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
    gain = 2.5 if "embed_tokens" in name else 0.3 if adds_to_residual else 1
    return values.normal_(0, gain / math.prod(shape[1:]) ** 0.5, generator=random)


def _area(least: int, most: int) -> dict[str, int]:
    return {"shortest_edge": least, "longest_edge": most}
