"""A checkpoint's weights under one set of names, whatever its layout."""

from __future__ import annotations

import logging
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from engine.checkpoint.layout import (
    EMBEDDING,
    MTP,
    OUTPUT_HEAD,
    check_layout,
    expected_shapes,
    first_few,
    is_left_out,
    published_name,
)
from engine.checkpoint.names import QUANTIZED_PARTS
from engine.checkpoint.progress import ProgressLog
from engine.checkpoint.quant.extras import is_another_head, is_quantizer_leftover
from engine.checkpoint.spec import ModelSpec, Quantization
from engine.checkpoint.tensors import Stored, list_tensors

if TYPE_CHECKING:
    import torch

    from engine.checkpoint.quant.weight import AnyWeight

logger = logging.getLogger(__name__)

_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|_scale)?")


class Weights:
    """The constructor reads only the files' headers, and checks them against the spec."""

    def __init__(self, files: list[Path], spec: ModelSpec, device: torch.device | None = None) -> None:
        """Quantized matrices are made and unpacked on `device`, or else on the CPU."""
        self._device = device
        self._quantization, self._expected = spec.quantization, expected_shapes(spec)
        self._tensors = {
            published_name(name): stored
            for path in files
            for name, stored in list_tensors(path).items()
            if not is_quantizer_leftover(name) and not is_left_out(name, spec)
        }
        in_use = tuple(
            f"{head}." for head in (spec.text.mtp_head and MTP, spec.pooling and spec.pooling.projection) if head
        )
        heads = [name for name in self._tensors if is_another_head(name) and not name.startswith(in_use)]
        for name in heads:
            del self._tensors[name]
        self._quantized: dict[str, dict[str, Stored]] = {}
        self._split_experts(spec)
        if spec.text.tied_embeddings and f"{EMBEDDING}.weight" not in self and f"{OUTPUT_HEAD}.weight" in self:
            self._tensors[f"{EMBEDDING}.weight"] = self._tensors.pop(f"{OUTPUT_HEAD}.weight")  # saving keeps only one
        self._quantized = self._set_aside_quantized()
        self._drop_zero_biases()
        shapes = {name: stored.shape for name, stored in self._tensors.items()}
        check_layout(spec, shapes | {f"{name}.weight": self._expected[f"{name}.weight"] for name in self._quantized})
        if heads:
            logger.info("The checkpoint also holds %s, which is not used.", first_few(heads))
        self._unread = {name for name in self._expected if name in self}
        self._count, self._progress = len(self._unread), ProgressLog()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name.removesuffix(".weight") in self._quantized

    def read(self, name: str, part: range | None = None, dim: int = 0) -> torch.Tensor:
        """A tensor, or just `part` of its dimension `dim`, in the stored dtype. It may be a view of the file."""
        tensor = self._tensors[name].open()
        self._note(name)
        return tensor if part is None else tensor.narrow(dim, part.start if part else 0, len(part))

    def matrix(self, layer: str, part: range | None = None, dim: int = 0, exact: bool = False) -> AnyWeight:
        """A layer's weight in two dimensions."""
        from engine.checkpoint.quant import formats

        name, how = f"{layer}.weight", self._quantization
        if how and layer in self._quantized:
            self._note(name)
            parts = {suffix: stored.open().to(self._device) for suffix, stored in self._quantized[layer].items()}
            return formats.read(layer, parts, self._expected[name], how).sliced(part, dim)
        if how and how.at_load and not exact and how.name in formats.QUANTIZERS:
            return formats.quantize(stored := self.read(name), how, part, dim, self._device or stored.device)
        return self.read(name, part, dim).flatten(1)

    def _note(self, name: str) -> None:
        self._unread.discard(name)
        self._progress.report("Loading weights: %.0f%%", 100 - 100 * len(self._unread) / self._count)

    def _set_aside_quantized(self) -> dict[str, dict[str, Stored]]:
        """Group quantized tensors by layer and suffix. Unlike the config, they reliably show which were skipped."""
        found: dict[str, dict[str, Stored]] = {}
        if not self._quantization or self._quantization.at_load:
            return found
        for name in list(self._tensors):
            if (match := QUANTIZED_PARTS.fullmatch(name)) and f"{match[1]}.weight" in self._expected:
                found.setdefault(match[1], {})[match[2]] = self._tensors.pop(name)
        for layer, parts in found.items():
            if f"{layer}.weight" in self._tensors:
                parts["weight"] = self._tensors.pop(f"{layer}.weight")
            for suffix in [suffix for suffix in parts if not _is_read(suffix, parts, self._quantization)]:
                if not _changes_nothing(suffix, stored := parts.pop(suffix), self._quantization):
                    self._tensors[f"{layer}.{suffix}"] = stored  # to be reported
        return found

    def _drop_zero_biases(self) -> None:
        """AutoGPTQ, for one, gives every layer a bias."""
        for name in self._tensors.keys() - self._expected.keys():
            layer, _, kind = name.rpartition(".")
            if kind == "bias" and f"{layer}.weight" in self._expected and not self._tensors[name].open().any():
                del self._tensors[name]

    def _split_experts(self, spec: ModelSpec) -> None:
        """Split tensors that fuse all of a layer's experts into a named view of each expert's matrices and scales."""
        if not (experts := spec.text.experts):
            return
        fused = {name: match for name in self._tensors if (match := _FUSED_EXPERTS.fullmatch(name))}
        tensors = {name: self._tensors.pop(name) for name in fused}
        for name, match in fused.items():
            prefix, kind, suffix = match.groups("")
            if len(tensors[name].shape) != 3 or name.removesuffix(suffix) not in tensors:
                self._tensors[name] = tensors[name]  # to be reported
                continue
            # The published files store [inputs, outputs], and transformers saves either order.
            outputs = 2 * experts.mlp_size if kind == "gate_up" else spec.text.hidden_size
            turned = tensors[name.removesuffix(suffix)].shape[1] != outputs
            count, rows, columns = (tensors[name].shape[i] for i in ((0, 2, 1) if turned else (0, 1, 2)))
            parts = kind.split("_")
            for expert in range(count):
                for i, part in enumerate(parts):
                    view = partial(_expert, tensors[name], expert, turned, i, len(parts))
                    shape = rows // len(parts), columns
                    self._tensors[f"{prefix}.{expert}.{part}_proj.weight{suffix}"] = Stored(shape, view)


def _is_read(suffix: str, parts: dict[str, Stored], how: Quantization) -> bool:
    """Whether `engine.checkpoint.quant.formats` uses this part of a layer, or another part that stands for it."""
    if suffix in ("weight", "weight_shape"):
        return True
    if how.name.startswith("bitsandbytes"):
        return suffix.startswith("weight.")
    if how.name in ("awq", "gptq"):
        return suffix in ("qweight", "qzeros", "scales") or (suffix, how.name) == ("g_idx", "gptq")
    scale = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"
    return suffix in (scale, "weight_g_idx") or (how.affine and suffix in ("weight_packed", "weight_zero_point"))


def _changes_nothing(suffix: str, stored: Stored, how: Quantization) -> bool:
    """Whether a tensor has only neutral values. Some quantizers save every tensor that any of their formats has."""
    values = stored.open().float()
    if suffix.endswith("g_idx"):
        return values.flatten().tolist() == [i // (how.group_size or values.numel()) for i in range(values.numel())]
    return suffix == "weight_zero_point" and not values.any()


def _expert(fused: Stored, expert: int, turned: bool, part: int, parts: int) -> torch.Tensor:
    matrix = fused.open()[expert]
    return (matrix.T if turned else matrix).chunk(parts)[part]
