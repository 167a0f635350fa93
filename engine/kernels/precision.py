"""In what numbers a rank keeps its weights and computes, and so which code multiplies its matrices."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import get_args

import torch
import torch.nn.functional as F

from engine.checkpoint.codes import CodeKind, Codes
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.kernels.dtypes import CACHE_DTYPES, cpu_has_bfloat16, select_dtype
from engine.kernels.linear import Linear
from engine.kernels.native.linear import NativeLinear, packed_product
from engine.kernels.packed import Packed, PackedLinear, pack, plain_product
from engine.kernels.self_check import Inputs, attempt, check_packed_product, require_close

logger = logging.getLogger(__name__)

AnyLinear = Linear | NativeLinear | PackedLinear


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype  # of activations
    cache_dtype: torch.dtype
    native: bool = (
        False  # whether matrices stay as they were stored, for the native kernels. If not, they take `dtype`.
    )
    int8: bool = False
    bfloat16_products: bool = False  # whether the large ones are rounded, on a processor that is faster for it
    triton: bool = False  # whether it may multiply quantized weights

    def linear(
        self,
        weight: torch.Tensor | Codes,
        bias: torch.Tensor | None = None,
        *,
        decode: bool = True,
        exact: bool = False,
    ) -> AnyLinear:
        """`weight` is as it was read, and is copied. An `exact` one is not rounded to int8."""
        if isinstance(weight, Codes):
            if packed := pack(weight):
                packed = packed.to(self.device)
                return PackedLinear(self._product(packed), packed.order, bias)
            weight = weight.dense()
        if self.native:
            return NativeLinear(weight, bias, int8=self.int8 and not exact, bfloat16=self.bfloat16_products)
        return Linear(self.placed(weight), bias, decode=decode)

    def placed(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name} with int8 products" if self.int8 else name + " with bfloat16 products" * self.bfloat16_products

    def _product(self, weight: Packed) -> Callable[[torch.Tensor], torch.Tensor]:
        if self.native:
            return packed_product(weight)
        if self.triton and not triton_problem(weight.kind, self.device, self.dtype):
            return _triton_product(weight)
        return partial(plain_product, weight)


def select_precision(config: EngineConfig, device: torch.device) -> Precision:
    int8, plain = config.quantize == "int8", config.attention_backend == "torch"
    if device.type != "cpu":
        obstacle = "It is for CPUs."
    elif config.dtype not in ("auto", "float32"):
        obstacle = "It needs --dtype auto or float32."
    elif plain:
        obstacle = "It needs the native kernels, which --attention-backend torch turns off."
    elif problem := native_problem():
        obstacle = f"It needs the native kernels, which failed: {problem}."
    else:
        rounded = config.dtype == "auto" and not int8 and cpu_has_bfloat16()
        return Precision(device, torch.float32, _cache_dtype(config, torch.float32), True, int8, rounded)
    if int8:
        raise SetupError(f"--quantize int8 cannot be used. {obstacle}")
    dtype, triton = select_dtype(config.dtype, device), device.type == "cuda" and not plain and find_spec("triton")
    return Precision(device, dtype, _cache_dtype(config, dtype), triton=bool(triton))


def _cache_dtype(config: EngineConfig, activations: torch.dtype) -> torch.dtype:
    wanted = CACHE_DTYPES.get(config.kv_cache_dtype, activations)
    return wanted if wanted.itemsize < activations.itemsize else activations


@cache
def native_problem() -> str | None:
    """Why the native kernels cannot be used on this machine, if they cannot."""
    if problem := attempt(_check_native_products):
        logger.warning("FALLBACK: The native CPU kernels failed: %s. Using torch's, which are slower.", problem)
    return problem


@cache
def triton_problem(kind: CodeKind, device: torch.device, dtype: torch.dtype) -> str | None:
    """Ranks need not agree on this, since a product makes no collective call."""
    if problem := attempt(partial(check_packed_product, _triton_product, kind, device, dtype)):
        logger.warning("FALLBACK: The triton kernel for %s weights failed: %s. torch's is far slower.", kind, problem)
    return problem


def _triton_product(weight: Packed) -> Callable[[torch.Tensor], torch.Tensor]:
    from engine.kernels import triton_packed

    return partial(triton_packed.product, weight)


def _check_native_products() -> None:
    cpu = torch.device("cpu")
    make = Inputs(torch.bfloat16, cpu, torch.float32)
    weight, bias = make.values(70, 200), make.values(70)
    for x in (make.values(1, 200), make.values(7, 200), make.values(50, 200)):
        expected = F.linear(x, weight, bias)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            require_close(NativeLinear(weight.to(dtype), bias)(x), expected, 1e-4)
        require_close(NativeLinear(weight, bias, int8=True)(x), expected, 3e-2)
    for kind in get_args(CodeKind):
        check_packed_product(packed_product, kind, cpu, torch.float32)
