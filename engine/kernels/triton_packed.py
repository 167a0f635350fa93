"""The product with quantized weights in Triton. They are widened in registers, so FP8 needs no FP8 arithmetic."""

import torch
import triton
import triton.language as tl

from engine.kernels.packed import Packed

_BUSY_PROGRAMS = 256
_MAX_SPLITS = 8


def product(weight: Packed, x: torch.Tensor) -> torch.Tensor:
    table = weight.scales if weight.table is None else weight.table  # any pointer will do where none is read
    return _product(x, weight.data, weight.scales, table, weight.kind, weight.group)


@triton.jit
def e4m3_to_half(bits):
    """1/256 of each value, exactly, since a float16's exponent has a bias that is larger by 8."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _add_product(total, x, codes, scales, table, live, KIND: tl.constexpr):
    """x [ROWS, k] times the weights of codes [OUTPUTS, k], which share a group in each row."""
    scale = tl.load(scales, live, 0.0)[:, None]
    if KIND == "table4":
        weights = tl.load(table + codes.to(tl.int32)) * scale
    elif KIND == "fp8":
        weights = e4m3_to_half(codes).to(tl.float32) * (scale * 256.0)
    else:
        weights = codes.to(tl.float32) * scale + tl.load(scales + 1, live, 0.0)[:, None]
    return total + tl.dot(x, tl.trans(weights.to(x.dtype)), input_precision="ieee")


@triton.jit(do_not_specialize=["m", "stretch"])
def _product_kernel(
    x, data, scales, table, out, m, n, columns, row_bytes, row_scales, stretch,
    KIND: tl.constexpr, FIELDS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One program for each block of the result, and each stretch of the columns."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    outputs = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)
    split, live, present = tl.program_id(2), outputs < n, (rows < m)[:, None]
    x += rows[:, None] * columns
    data += outputs[:, None] * row_bytes
    total = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for first in range(split * stretch, tl.minimum((split + 1) * stretch, columns), DEPTH):
        group = scales + outputs * row_scales + first // GROUP * FIELDS
        if KIND == "int4" or KIND == "table4":
            at = tl.arange(0, DEPTH // 2)[None, :]
            pairs = tl.load(data + first // 2 + at, live[:, None], 0)
            k = first + at // 16 * 32 + at % 16
            low, high = (
                tl.load(x + k, present & (k < columns), 0.0),
                tl.load(x + k + 16, present & (k + 16 < columns), 0.0),
            )
            total = _add_product(total, low, pairs & 15, group, table, live, KIND)
            total = _add_product(total, high, pairs >> 4, group, table, live, KIND)
        else:
            k = first + tl.arange(0, DEPTH)[None, :]
            inputs = tl.load(x + k, present & (k < columns), 0.0)
            total = _add_product(total, inputs, tl.load(data + k, live[:, None], 0), group, table, live, KIND)
    at_out = (split * m + rows[:, None]) * n + outputs[None, :]
    tl.store(out + at_out, total.to(out.dtype.element_ty), present & live[None, :])


@torch.library.custom_op("qwen2vl::packed_product", mutates_args=[])
def _product(
    x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, table: torch.Tensor, kind: str, group: int
) -> torch.Tensor:
    (m, columns), n, depth = x.shape, len(data), min(group, 64)
    rows, outputs = (16, 64) if m <= 32 else (128 // x.element_size(), 128)
    blocks = triton.cdiv(m, rows), triton.cdiv(n, outputs)
    # A narrow layer would leave most of the card idle, so its columns are split. They are summed in a fixed order.
    splits = max(1, min(_MAX_SPLITS, _BUSY_PROGRAMS // (blocks[0] * blocks[1]), columns // (4 * depth)))
    out = x.new_empty((splits, m, n), dtype=torch.float32 if splits > 1 else x.dtype)
    _product_kernel[(*blocks, splits)](
        x.contiguous(), data, scales, table, out, m, n, columns, data.stride(0), scales.stride(0),
        triton.cdiv(columns, splits * depth) * depth, kind, scales.shape[2], group, rows, outputs, depth, num_stages=2,
    )  # fmt: skip
    return out.sum(0).to(x.dtype) if splits > 1 else out.view(m, n)


_product.register_fake(lambda x, data, *_: x.new_empty(len(x), len(data)))
