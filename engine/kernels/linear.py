"""A matmul whose weight is stored in the best layout for this device."""

import os

import torch
import torch.nn.functional as F

from engine.kernels.dtypes import cpu_has_bfloat16

# oneDNN and torch each cache a kernel for the last 1,024 shapes. Every step brings new shapes, so the heap that the
# caches pin grows by gigabytes, although a step uses about a dozen. Both read these at their first matmul.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "32")


class Linear:
    """x @ weight.T + bias. The weight may have no rows or no columns."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, decode: bool = True) -> None:
        """`decode` says that the layer mostly sees a few rows at a time, which decides the layout on a CPU."""
        self._bias = bias
        self._packed = weight.numel() > 0 and packs_weights(weight.device, weight.dtype)
        # Given a plain matrix, oneDNN would copy it into its blocked layout on every call.
        rows_hint = 8 if decode else 1024
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows_hint) if self._packed else weight
        self.plain_weight = None if self._packed else weight

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return F.linear(x, self._weight, self._bias)


def packs_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `Linear` keeps its own, rearranged copy of a weight."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if torch.cpu.get_capabilities().get("architecture") != "x86_64":
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bfloat16())
