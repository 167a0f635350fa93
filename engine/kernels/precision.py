"""Chooses the dtypes in which a rank stores weights and computes, and from them the matmul implementation."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from typing import get_args

import torch
import torch.nn.functional as F

from engine.checkpoint.quant.weight import AnyWeight, QuantizedWeight, QuantType
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.kernels.dtypes import CACHE_DTYPES, cpu_has_bfloat16, select_dtype
from engine.kernels.linear import Linear
from engine.kernels.native.linear import NativeLinear, packed_matmul
from engine.kernels.self_check import Inputs, attempt, check_quantized_linear, require_close
from engine.kernels.torch.packed import PackedLinear, pack, plain_matmul
from engine.kernels.triton import layers

logger = logging.getLogger(__name__)

AnyLinear = Linear | NativeLinear | PackedLinear
GroupedExperts = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (x, the router's logits) -> [T, hidden]


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype  # of activations
    cache_dtype: torch.dtype
    native: bool = False  # whether the native CPU kernels are used, which keep weights in their stored dtype
    int8: bool = False
    bfloat16_matmuls: bool = False  # whether large matmuls run in bfloat16, on a CPU where that is faster
    triton: bool = False  # whether Triton kernels may be used for quantized weights and experts
    fp8_activations: bool = False
    _failed: set[str] = field(default_factory=set, compare=False)

    @property
    def fell_back(self) -> bool:
        return bool(self._failed)

    def linear(
        self, weight: AnyWeight, bias: torch.Tensor | None = None, *, decode: bool = True, exact: bool = False
    ) -> AnyLinear:
        """Build a layer from a copy of the checkpoint's `weight`. An `exact` one is never quantized to int8."""
        if isinstance(weight, QuantizedWeight):
            if layer := self._quantized_linear(weight, bias):
                return layer
            weight = weight.dense()
        if self.native:
            return NativeLinear(weight, bias, int8=self.int8 and not exact, bfloat16=self.bfloat16_matmuls)
        return Linear(self.placed(weight), bias, decode=decode)

    def experts(self, gate_up: AnyWeight, down: AnyWeight, per_token: int) -> GroupedExperts | None:
        """Each matrix holds all experts, stacked by rows. Returns None if the kernel fails its self-check."""
        kinds = {matrix.kind if isinstance(matrix, QuantizedWeight) else None for matrix in (gate_up, down)}
        if not all(self._passes(layers.experts_problem(kind, self.device, self.dtype)) for kind in kinds):
            return None
        return layers.experts(self.device, self.dtype, gate_up, down, per_token)

    def placed(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name} with int8 products" if self.int8 else name + " with bfloat16 products" * self.bfloat16_matmuls

    def _quantized_linear(self, weight: QuantizedWeight, bias: torch.Tensor | None) -> PackedLinear | None:
        device, dtype = self.device, self.dtype
        if self.triton and self._passes(layers.linear_problem(weight.kind, device, dtype)):
            fp8 = self.fp8_activations and self._passes(layers.fp8_activations_problem(device, dtype))
            return layers.linear(device, dtype, weight, bias, fp8)
        if not (packed := pack(weight)):
            return None
        packed = packed.to(device)
        return PackedLinear(packed_matmul(packed) if self.native else partial(plain_matmul, packed), packed.order, bias)

    def _passes(self, problem: str | None) -> bool:
        if problem:
            self._failed.add(problem)
        return not problem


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
    dtype = select_dtype(config.dtype, device)
    triton = device.type != "cpu" and not plain and bool(find_spec("triton"))
    fp8 = config.fp8_activations
    if fp8 and not (triton and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 9)):
        raise SetupError(
            "--fp8-activations cannot be used. "
            "It needs bfloat16, Triton, and a card with FP8 tensor cores, such as an L4, an L40S or an H100."
        )
    return Precision(device, dtype, _cache_dtype(config, dtype), triton=triton, fp8_activations=fp8)


def _cache_dtype(config: EngineConfig, activations: torch.dtype) -> torch.dtype:
    wanted = CACHE_DTYPES.get(config.kv_cache_dtype, activations)
    return wanted if wanted.itemsize < activations.itemsize else activations


@cache
def native_problem() -> str | None:
    """Returns the reason why the native kernels cannot be used on this machine, or None if they can."""
    if problem := attempt(_check_native_matmuls):
        logger.warning("FALLBACK: The native CPU kernels failed: %s. Using torch's, which are slower.", problem)
    return problem


def _check_native_matmuls() -> None:
    cpu = torch.device("cpu")
    make = Inputs(torch.bfloat16, cpu, torch.float32)
    weight, bias = make.values(70, 200), make.values(70)
    for x in (make.values(1, 200), make.values(7, 200), make.values(50, 200)):
        expected = F.linear(x, weight, bias)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            require_close(NativeLinear(weight.to(dtype), bias)(x), expected, 1e-4)
        require_close(NativeLinear(weight, bias, int8=True)(x), expected, 3e-2)
    for kind in get_args(QuantType):
        check_quantized_linear(_native_packed, kind, cpu, torch.float32)


def _native_packed(matrix: QuantizedWeight) -> Callable[[torch.Tensor], torch.Tensor] | None:
    return packed_matmul(packed) if (packed := pack(matrix)) else None
