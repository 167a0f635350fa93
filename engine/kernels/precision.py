"""In what numbers a rank keeps its weights and computes, and so which code multiplies its matrices."""

import logging
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F

from engine.config import EngineConfig
from engine.errors import SetupError
from engine.kernels.dtypes import cpu_has_bfloat16, select_dtype
from engine.kernels.linear import Linear
from engine.kernels.native.linear import NativeLinear
from engine.kernels.self_check import Inputs, attempt, require_close

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype  # of activations and the KV cache
    native: bool = (
        False  # whether matrices stay as they were stored, for the native kernels. If not, `dtype` is theirs.
    )
    int8: bool = False
    bfloat16_products: bool = False  # whether the large ones are rounded, on a processor that is faster for it

    def linear(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, decode: bool = True, exact: bool = False
    ) -> Linear | NativeLinear:
        """`weight` is as it was read, and is copied. An `exact` one is never quantized."""
        if self.native:
            return NativeLinear(weight, bias, int8=self.int8 and not exact, bfloat16=self.bfloat16_products)
        return Linear(self.placed(weight), bias, decode=decode)

    def placed(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name} with int8 products" if self.int8 else name + " with bfloat16 products" * self.bfloat16_products


def select_precision(config: EngineConfig, device: torch.device) -> Precision:
    if device.type != "cpu":
        obstacle = "It is for CPUs."
    elif config.dtype not in ("auto", "float32"):
        obstacle = "It needs --dtype auto or float32."
    elif config.attention_backend == "torch":
        obstacle = "It needs the native kernels, which --attention-backend torch turns off."
    elif problem := native_problem():
        obstacle = f"It needs the native kernels, which failed: {problem}."
    else:
        rounded = config.dtype == "auto" and not config.quantize and cpu_has_bfloat16()
        return Precision(device, torch.float32, True, config.quantize == "int8", rounded)
    if config.quantize:
        raise SetupError(f"--quantize {config.quantize} cannot be used. {obstacle}")
    return Precision(device, select_dtype(config.dtype, device))


@cache
def native_problem() -> str | None:
    """Why the native kernels cannot be used on this machine, if they cannot."""
    if problem := attempt(_check_products):
        logger.warning("FALLBACK: The native CPU kernels failed: %s. Using torch's, which are slower.", problem)
    return problem


def _check_products() -> None:
    make = Inputs(torch.bfloat16, torch.device("cpu"), torch.float32)
    weight, bias = make.values(70, 200), make.values(70)
    for x in (make.values(1, 200), make.values(7, 200), make.values(50, 200)):
        expected = F.linear(x, weight, bias)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            require_close(NativeLinear(weight.to(dtype), bias)(x), expected, 1e-4)
        require_close(NativeLinear(weight, bias, int8=True)(x), expected, 3e-2)
