"""A quantized model written out unquantized, which transformers can run without any quantizer's library."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from engine.checkpoint.files import read_json
from engine.checkpoint.layout import LayerLayout, layers
from engine.checkpoint.quant.weight import QuantizedWeight
from engine.checkpoint.weights import Weights
from engine.config import EngineConfig


@contextmanager
def plain_checkpoint(config: EngineConfig, dtype: torch.dtype) -> Iterator[Path]:
    """Yields the model's own folder, or a temporary one with its weights dequantized."""
    # transformers has no MTP head, and always has a vision encoder.
    spec = replace(config, speculate=0, speculative_method="auto", language_model_only=False).read_spec()
    weights = config.checkpoint.weight_files()
    source = config.checkpoint.metadata_folder()
    if not spec.quantization or spec.quantization.name == "int8":
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="qwen2vl-verify-") as temporary:
        folder, opened = Path(temporary), Weights(weights, spec)
        where: dict[str, str] = {}
        for path in source.iterdir():
            if path.suffix in (".json", ".jinja", ".txt") and not path.name.endswith(".index.json"):
                shutil.copy(path, folder)
        settings = read_json(source / "config.json")
        for level in (settings, settings.get("text_config") or {}):
            level.pop("quantization_config", None)
            level.pop("torch_dtype", None)
            level.pop("transformers_weights", None)
            level["dtype"] = str(dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(settings))
        nested = settings["model_type"].startswith("qwen3")  # transformers renames only the older families' weights
        for number, tensors in enumerate(_tensors(opened, list(layers(spec)), dtype)):
            named = {_nested(name) if nested else name: t.contiguous() for name, t in tensors.items()}
            save_file(named, folder / f"{number}.safetensors", {"format": "pt"})
            where |= dict.fromkeys(named, f"{number}.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
        yield folder


def _tensors(weights: Weights, all_layers: list[LayerLayout], dtype: torch.dtype) -> Iterator[dict[str, torch.Tensor]]:
    """Yields the tensors one layer at a time."""

    def values(layer: LayerLayout, name: str) -> torch.Tensor:
        if layer.kind == "table":
            return weights.read(name + layer.suffix).to(torch.float32 if layer.float32 else dtype)
        matrix = weights.matrix(name, exact=layer.kind == "exact")
        return (matrix.dense() if isinstance(matrix, QuantizedWeight) else matrix).reshape(layer.shape).to(dtype)

    gates = torch.empty(0)
    for layer in all_layers:
        experts, _, part = layer.name.partition(".{}.")
        if part:  # transformers holds all of a layer's experts in two tensors
            stacked = torch.stack([values(layer, layer.name.format(i)) for i in range(layer.copies)])
            if part == "gate_proj":
                gates = stacked
            elif part == "up_proj":
                yield {f"{experts}.gate_up_proj": torch.cat([gates, stacked], dim=1)}
            else:
                yield {f"{experts}.down_proj": stacked}
        elif layer.name + layer.suffix in weights:
            bias = {f"{layer.name}.bias": weights.read(f"{layer.name}.bias").to(dtype)} if layer.bias else {}
            yield {layer.name + layer.suffix: values(layer, layer.name), **bias}


def _nested(name: str) -> str:
    return f"model.{name}" if name.startswith("visual.") else name.replace("model.", "model.language_model.", 1)
