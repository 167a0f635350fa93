"""The checkpoints that are checked and timed. They are written with no quantizer's library, since none is installed."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from scripts.models.standin import SHAPES, byte_tokenizer, write_checkpoint, write_standin
from scripts.models.standin_qwen3_5 import TEXT, VISION

Config = dict[str, Any]
Tensors = dict[str, Tensor]


def write_bases(folder: Path) -> None:
    for shape in ("tiny", "gpu"):
        write_standin(shape, folder / shape)


def _words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(rows: int, columns: int, groups: int, spread: float) -> Tensor:
    """Returns scales [rows, groups] that give normal-sized weights from codes with standard deviation `spread`."""
    return (0.5 + torch.rand(rows, groups)) / (spread * columns**0.5)


def _awq(rows: int, columns: int) -> Tensors:
    groups = -(-columns // 128)
    scales = _scales(rows, columns, groups, 6.5).T.half()
    return {"qweight": _words(columns, rows // 8), "qzeros": _words(groups, rows // 8), "scales": scales}


def _gptq(bits: int, scattered: bool, rows: int, columns: int) -> Tensors:
    groups, each = -(-columns // 128), 32 // bits
    order = torch.randperm(columns) if scattered else torch.arange(columns)
    scales = _scales(rows, columns, groups, 0.4 * 2**bits).T.half()
    packed = {"qweight": _words(columns // each, rows), "qzeros": _words(groups, rows // each)}
    return packed | {"scales": scales, "g_idx": (order // 128).int()}


def _fp8_blocks(rows: int, columns: int) -> Tensors:
    scales = _scales(-(-rows // 128), columns, -(-columns // 128), 64)
    return {"weight": (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _compressed_int4(rows: int, columns: int) -> Tensors:
    scales = _scales(rows, columns, columns // 32, 4.6).bfloat16()
    return {"weight_packed": _words(rows, columns // 8), "weight_scale": scales}


def _bitsandbytes(rows: int, columns: int) -> Tensors:
    """Its 16 values are normal quantiles, as NF4's are."""
    table = torch.distributions.Normal(0, 1).icdf(torch.linspace(0.03, 0.97, 16))
    state = json.dumps({"shape": [rows, columns], "blocksize": 64}).encode()
    return {
        "weight": torch.randint(256, (rows * columns // 2, 1), dtype=torch.uint8),
        "weight.absmax": _scales(rows, columns, columns // 64, 0.5).flatten(),
        "weight.quant_map": table / table.max(),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }


_AWQ = {"quant_method": "awq", "group_size": 128, "modules_to_not_convert": ["visual"]}
_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_INT4 = {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}}
FORMATS: dict[str, tuple[Callable[[int, int], Tensors], Config]] = {
    "AWQ": (_awq, _AWQ),
    "GPTQ in activation order": (partial(_gptq, 4, True), {"quant_method": "gptq", "bits": 4}),
    "GPTQ in 8 bits": (partial(_gptq, 8, False), {"quant_method": "gptq", "bits": 8}),
    "FP8 in blocks": (_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "compressed-tensors": (
        _compressed_int4,
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": _INT4},
    ),
    "NF4": (_bitsandbytes, _NF4),
}


def write_quantized(source: Path, out: Path, name: str) -> None:
    """Replace the decoder's matrices with random quantized ones, wherever their sizes allow it."""
    (make, config), tensors = FORMATS[name], _read(source)
    torch.manual_seed(0)
    for layer in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors[f"{layer}.weight"].shape
        if rows % 64 == columns % 64 == 0:
            del tensors[f"{layer}.weight"]
            tensors |= {f"{layer}.{suffix}": tensor for suffix, tensor in make(rows, columns).items()}
    _write(source, out, tensors, {"quantization_config": config})


def write_adapter(source: Path, out: Path, merged: Path) -> None:
    """A LoRA adapter on attention in both towers, and a checkpoint with that adapter merged in."""
    tensors, rank = _read(source), 8
    factors: Tensors = {}
    torch.manual_seed(0)
    for name in [key for key in tensors if key.endswith(("q_proj.weight", "o_proj.weight", "attn.qkv.weight"))]:
        rows, columns = tensors[name].shape
        a, b = (torch.randn(rank, columns) / columns**0.5).bfloat16(), (torch.randn(rows, rank) / 4).bfloat16()
        factors |= {name.replace("weight", f"lora_{half}.weight"): factor for half, factor in (("A", a), ("B", b))}
        tensors[name] = tensors[name].float() + b.float() @ a.float()
    out.mkdir()
    save_file(factors, out / "adapter_model.safetensors")
    (out / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    _write(source, merged, tensors, {"torch_dtype": "float32"})


# The published sizes of Qwen3-VL-30B-A3B, and those of Qwen2.5-VL's encoder. The defaults give the rest.
_30B_A3B = {
    "model_type": "qwen3_vl_moe",
    "rope_scaling": None,
    "text_config": {
        **{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 262144},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    },
    "vision_config": {"out_hidden_size": 2048, "patch_size": 16},
}
_QWEN2_5 = {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280, "out_hidden_size": 3584}}


def _qwen3_5(model_type: str, layers: int, text: Config, vision: Config) -> Config:
    """Qwen3.5's config, given how it differs from the 0.8B's."""
    kinds = TEXT["layer_types"][:4] * (layers // 4)
    text = TEXT | {"model_type": f"{model_type}_text", "num_hidden_layers": layers, "layer_types": kinds} | text
    vision = VISION | {"model_type": model_type, "out_hidden_size": text["hidden_size"]} | vision
    family = {"model_type": model_type, "rope_scaling": None, "tie_word_embeddings": text["tie_word_embeddings"]}
    return family | {"text_config": text, "vision_config": vision}


_27B_TEXT = {
    **{"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4},
    **{"linear_num_value_heads": 48, "tie_word_embeddings": False},
}
_35B_A3B_TEXT = {
    **{"hidden_size": 2048, "num_attention_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": False},
    **{"num_experts": 256, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}
_TINY_TEXT = {  # for trying out the script
    **{"vocab_size": SHAPES["tiny"].vocab, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]},
}
_TINY_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 1}
_LARGE_VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_27B = _qwen3_5("qwen3_5", 64, _27B_TEXT, _LARGE_VISION)
_FP8 = {"quant_method": "fp8", "ignored_layers": ["visual"]}
# By name: a stand-in's shape, changes to its config, and settings of the engine.
BENCHMARKS: dict[str, tuple[str, Config, Config]] = {
    **{shape: (shape, {}, {}) for shape in SHAPES},
    "7b-awq": ("7b", {"quantization_config": _AWQ}, {}),
    "7b-nf4": ("7b", {"quantization_config": _NF4 | {"llm_int8_skip_modules": ["visual"]}}, {}),
    "7b-fp8": ("7b", {"quantization_config": _FP8}, {}),
    "7b-qwen2.5": ("7b", _QWEN2_5, {}),
    "30b-a3b": ("7b", _30B_A3B, {}),
    "3.5-tiny": ("tiny", _qwen3_5("qwen3_5", 2, _TINY_TEXT, _TINY_VISION), {}),
    "3.5-0.8b": ("7b", _qwen3_5("qwen3_5", 24, {}, {}), {}),
    "3.5-27b": ("7b", _27B, {}),
    "3.5-27b-fp8": ("7b", _27B | {"quantization_config": _FP8}, {}),
    "3.5-35b-a3b": ("7b", _qwen3_5("qwen3_5_moe", 40, _35B_A3B_TEXT, _LARGE_VISION), {}),
}
BENCHMARKS["7b-fp8-activations"] = (*BENCHMARKS["7b-fp8"][:2], {"fp8_activations": True})


def write_without_weights(name: str, out: Path) -> None:
    shape, changes, _ = BENCHMARKS[name]
    write_checkpoint(out, SHAPES[shape], {}, byte_tokenizer())
    _update_config(out, changes)
    images = json.loads((path := out / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(images | {"patch_size": changes.get("vision_config", {}).get("patch_size", 14)}))


def _read(folder: Path) -> Tensors:
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def _write(source: Path, out: Path, tensors: Tensors, changes: Config) -> None:
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("model*"))
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, out / "model.safetensors", {"format": "pt"}
    )
    _update_config(out, changes)


def _update_config(folder: Path, changes: Config) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
