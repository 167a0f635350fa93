"""Reads each quantization format into a `QuantizedWeight`, and implements the quantizers that run at load."""

import json
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine.checkpoint.quant.weight import QuantizedWeight, QuantType, stack
from engine.checkpoint.spec import Quantization
from engine.errors import SetupError

Parts = dict[str, Tensor]  # by the suffix after the layer's name

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight columns
_FP8_LARGEST = 448
_QUANTIZED_AT_ONCE = 2**22


def read(layer: str, parts: Parts, shape: tuple[int, ...], how: Quantization) -> QuantizedWeight:
    rows, columns = shape[0], math.prod(shape[1:])
    reader = _bitsandbytes if how.name.startswith("bitsandbytes") else _READERS.get(how.name, _scaled)
    try:
        codes = reader(parts, rows, columns, how)
        _require(codes.shape == (rows, columns) and codes.groups.shape == (columns,), f"it is not {rows} by {columns}")
        fit = len(codes.scales) == rows and 0 <= codes.groups.min() <= codes.groups.max() < codes.scales.shape[1]
        _require(
            bool(fit) and (codes.zeros is None or codes.zeros.shape == codes.scales.shape), "its scales do not fit"
        )
    except KeyError as key:
        raise SetupError(f"The checkpoint lacks {layer}.{key.args[0]}, which {how.name} needs.") from None
    except (ValueError, RuntimeError, IndexError) as error:
        raise SetupError(f"The checkpoint's {layer} cannot be read as {how.name}: {error}.") from None
    return codes


def _awq(parts: Parts, rows: int, columns: int, how: Quantization) -> QuantizedWeight:
    def unpacked(words: Tensor) -> Tensor:
        return _unpack(words, 4).unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1).T

    scales, zeros = parts["scales"].float().T, unpacked(parts["qzeros"]).float()
    return QuantizedWeight("int4", unpacked(parts["qweight"]), _in_order(columns, how.group_size), scales, zeros)


def _gptq(parts: Parts, rows: int, columns: int, how: Quantization) -> QuantizedWeight:
    codes, scales = _unpack(parts["qweight"].T, how.bits), parts["scales"].float().T
    zeros = _unpack(parts["qzeros"], how.bits).T.float() + how.zero_offset
    groups = parts["g_idx"].long().cpu() if "g_idx" in parts else _in_order(columns, how.group_size)
    return QuantizedWeight(_integers(how), codes, groups, scales, zeros)


def _scaled(parts: Parts, rows: int, columns: int, how: Quantization) -> QuantizedWeight:
    """FP8 and compressed-tensors, with a scale for the tensor, or for each row, group or block."""
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"].float()
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    scales = scales.repeat_interleave(rows if len(scales) == 1 else how.block_rows, dim=0)[:rows]
    ordered = "weight_g_idx" in parts and bool((parts["weight_g_idx"] != -1).any())  # -1 means not reordered
    groups = parts["weight_g_idx"].long().cpu() if ordered else _in_order(columns, how.group_size)
    if not how.affine:
        _require(parts["weight"].dtype == torch.float8_e4m3fn, f"its weight is {parts['weight'].dtype}")
        return QuantizedWeight("fp8", parts["weight"].view(torch.uint8), groups, scales)
    middle, stored_zeros = 2 ** (how.bits - 1), parts.get("weight_zero_point")  # its integers are signed
    if "weight_packed" in parts:
        codes = _unpack(parts["weight_packed"], how.bits)[:, :columns]
    else:
        codes = (parts["weight"].short() + middle).to(torch.uint8)
    if stored_zeros is None:
        zeros = torch.full_like(scales, middle)
    elif stored_zeros.dtype == torch.int32:
        zeros = _unpack(stored_zeros.T, how.bits).T[:rows].float()
    else:
        zeros = (stored_zeros.float() + middle).expand_as(scales)
    return QuantizedWeight(_integers(how), codes, groups, scales, zeros)


def _bitsandbytes(parts: Parts, rows: int, columns: int, how: Quantization) -> QuantizedWeight:
    state = json.loads(parts[f"weight.quant_state.{how.name.replace('-', '__')}"].cpu().numpy().tobytes())
    _require(state["shape"] == [rows, columns], f"it is {state['shape']}, not {[rows, columns]}")
    scales = parts["weight.absmax"]
    if "weight.nested_absmax" in parts:  # the scales are quantized too
        outer = parts["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts["weight.nested_quant_map"][scales.int()] * outer + state["nested_offset"]
    return _from_blocks(parts["weight"], scales.float(), parts["weight.quant_map"], state["blocksize"], rows, columns)


def _from_blocks(packed: Tensor, scales: Tensor, table: Tensor, block: int, rows: int, columns: int) -> QuantizedWeight:
    """bitsandbytes' blocks cross row boundaries, so the group size is the gcd of the block and the row length."""
    pairs = packed.flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()[: rows * columns].view(rows, columns)
    group = math.gcd(block, columns)
    scales = scales.repeat_interleave(block // group)[: rows * columns // group].view(rows, -1)
    return QuantizedWeight("table4", codes, _in_order(columns, group), scales, table=table.to(torch.float32, copy=True))


def quantize(weight: Tensor, how: Quantization, part: range | None, dim: int, device: torch.device) -> QuantizedWeight:
    """Returns `part` as it would be if the whole were quantized, but quantizes only the blocks that it touches."""
    block = how.group_size or weight.shape[1]
    whole_rows = block // math.gcd(block, weight.shape[1])  # the fewest rows that hold a whole number of blocks
    if part is not None and (dim == 0 or whole_rows == 1):
        unit = block if dim else whole_rows
        first, end = (part.start // unit * unit, -(-part.stop // unit) * unit) if part else (0, unit)
        weight = weight[:, first:end] if dim else weight[first:end]
        part = range(part.start - first, part.stop - first)
    step = whole_rows * max(1, _QUANTIZED_AT_ONCE // (whole_rows * weight.shape[1]))
    return stack([QUANTIZERS[how.name](rows, device) for rows in weight.split(step)]).sliced(part, dim)


def _quantize_4_bits(kind: str, weight: Tensor, device: torch.device) -> QuantizedWeight:
    try:
        from bitsandbytes.functional import quantize_4bit
    except ImportError:
        raise SetupError(f"--quantize bitsandbytes-{kind} needs bitsandbytes: install qwen2vl-serve[bnb].") from None
    packed, state = quantize_4bit(weight.to(device).contiguous(), blocksize=64, quant_type=kind)
    return _from_blocks(packed, state.absmax, state.code, 64, *weight.shape)


def _quantize_fp8(weight: Tensor, device: torch.device) -> QuantizedWeight:
    wide = weight.to(device, torch.float32, copy=True)
    scales = wide.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / _FP8_LARGEST
    codes = wide.div_(scales).clamp_(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn)
    return QuantizedWeight("fp8", codes.view(torch.uint8), _in_order(weight.shape[1], None), scales)


_READERS = {"awq": _awq, "gptq": _gptq}
QUANTIZERS: dict[str, Callable[[Tensor, torch.device], QuantizedWeight]] = {
    "bitsandbytes-nf4": partial(_quantize_4_bits, "nf4"),
    "bitsandbytes-fp4": partial(_quantize_4_bits, "fp4"),
    "fp8": _quantize_fp8,
}


def _unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, n] of int32 as [rows, n * 32 / bits] of uint8, lowest bits first."""
    _require(words.dtype == torch.int32, f"its packed values are {words.dtype}")
    pairs = words.flatten().view(torch.uint8).view(len(words), -1)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


def _in_order(columns: int, group_size: int | None) -> Tensor:
    return torch.arange(columns) // (group_size or columns)


def _integers(how: Quantization) -> QuantType:
    return "int4" if how.bits == 4 else "int8"


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
