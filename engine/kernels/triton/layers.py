"""Quantized layers and experts on Triton's kernels, and their checks. Triton is imported only when one is used.

One rank may fall back while the others do not, since these layers make no collective call.
"""

# mypy: disallow-untyped-defs, disallow-incomplete-defs

import logging
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from engine.checkpoint.quant.weight import AnyWeight, QuantizedWeight, QuantType
from engine.kernels.self_check import (
    Inputs,
    attempt,
    check_experts,
    check_quantized_linear,
    random_quantized_weight,
    require_close,
)
from engine.kernels.torch.packed import PackedLinear

logger = logging.getLogger(__name__)

_FP8_ROUNDING = 0.06  # the tolerance for a matmul whose input keeps three bits of mantissa


def linear(
    device: torch.device,
    dtype: torch.dtype,
    matrix: QuantizedWeight,
    bias: Tensor | None = None,
    fp8_activations: bool = False,
) -> PackedLinear | None:
    """Returns None if the quantized layout would be no smaller than 16 bits."""
    from engine.kernels.triton import matmul, scaled_matmul
    from engine.kernels.triton.weights import Weight

    if not (weight := Weight.quantized(matrix, device, dtype)):
        return None
    multiply = scaled_matmul.linear if fp8_activations and scaled_matmul.takes(weight) else matmul.linear
    return PackedLinear(partial(multiply, weight, bias), order=None, bias=None)  # the kernels apply both


def experts(
    device: torch.device, dtype: torch.dtype, gate_up: AnyWeight, down: AnyWeight, per_token: int
) -> Callable[[Tensor, Tensor], Tensor]:
    from engine.kernels.triton import experts
    from engine.kernels.triton.weights import Weight

    def placed(matrix: AnyWeight) -> Weight:
        if isinstance(matrix, QuantizedWeight):
            if weight := Weight.quantized(matrix, device, dtype):
                return weight
            matrix = matrix.dense()
        return Weight.dense(matrix.to(device, dtype).contiguous())

    return partial(experts.experts, placed(gate_up), placed(down), per_token)


@cache
def linear_problem(kind: QuantType, device: torch.device, dtype: torch.dtype) -> str | None:
    def check() -> None:
        from engine.kernels.triton.matmul import MOST_FUSED_ROWS

        rows = (2, 20, 40, 150, MOST_FUSED_ROWS + 1)  # each size of tile, and cuBLAS
        check_quantized_linear(partial(linear, device, dtype), kind, device, dtype, rows)

    return _problem(check, f"The triton kernel for {kind} weights", "torch's is far slower.")


@cache
def experts_problem(kind: QuantType | None, device: torch.device, dtype: torch.dtype) -> str | None:
    check = partial(check_experts, partial(experts, device, dtype), kind, device, dtype)
    return _problem(check, f"The triton kernel for {kind or 'unquantized'} experts", "One by one, they are far slower.")


@cache
def fp8_activations_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    def check() -> None:
        matrix = random_quantized_weight("fp8", 80, torch.zeros(608, dtype=torch.int64))
        make = Inputs(dtype, device, dtype)
        x, bias = make.values(200, 608), make.values(80)
        layer = linear(device, dtype, matrix, bias, fp8_activations=True)
        assert layer
        require_close(layer(x), x.cpu().float() @ matrix.dense().T + bias.cpu(), _FP8_ROUNDING)

    return _problem(check, "The product of FP8 activations", "They stay in 16 bits.")


def _problem(check: Callable[[], None], kernel: str, consequence: str) -> str | None:
    if problem := attempt(check):
        logger.warning("FALLBACK: %s failed: %s. %s", kernel, problem, consequence)
    return problem
