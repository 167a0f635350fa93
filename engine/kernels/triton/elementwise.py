"""Norms, rotary embeddings and activations. Each kernel replaces several of torch's, and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.contract import HeadNorm
from engine.kernels.triton.launch import cdiv, launch, next_power_of_2, wait_for_inputs

_ACTIVATION_BLOCK = 1024
_HEADS_AT_ONCE = 16


@triton.jit
def _add_norm_kernel(x, residual, weight, bias, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program for each row. With a bias it is a layer norm, and without one an RMS norm."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)  # no kernel writes it, so it need not wait
    wait_for_inputs(PDL)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total.to(residual.dtype.element_ty), inside)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0.0)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain
    if bias is not None:
        normed += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    assert x.is_contiguous()
    assert residual.is_contiguous()
    out, (rows, width) = torch.empty_like(x), x.shape
    block = next_power_of_2(width)
    warps = 4 if block <= 2048 else 8
    launch(_add_norm_kernel, (rows,), x, residual, weight, bias, out, eps, width, block, num_warps=warps)
    return out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_layer_norm(x, residual, weight, None, eps)


@triton.jit
def _rotate_and_store(low, high, cos, sin, out, channels, inside, HALF: tl.constexpr):
    """`low` and `high` [heads, channels] are the halves of some heads, and `out` points at their first channels."""
    used = channels < HALF
    turned = low * tl.load(cos + channels, used, 0.0) + high * tl.load(sin + channels, used, 0.0)
    tl.store(out + channels, turned, inside)
    turned = high * tl.load(cos + HALF + channels, used, 0.0) + low * tl.load(sin + HALF + channels, used, 0.0)
    tl.store(out + HALF + channels, turned, inside)


@triton.jit
def _rotate_kernel(
    x, cos, sin, out, STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each row and each group of AT_ONCE heads."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    heads, channels = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (channels < SIZE // 2)
    source = x + row * STRIDE + heads * SIZE + channels
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)
    target = out + (row * HEADS + heads) * SIZE
    _rotate_and_store(low, high, cos + row * SIZE, sin + row * SIZE, target, channels, inside, SIZE // 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (rows, heads, size), out = x.shape, x.new_empty(x.shape)
    assert x.stride()[1:] == (size, 1) or heads == 1
    grid, block = (rows, cdiv(heads, _HEADS_AT_ONCE)), next_power_of_2(size // 2)
    launch(_rotate_kernel, grid, x, cos, sin, out, x.stride(0), heads, size, _HEADS_AT_ONCE, block)
    return out


@triton.jit
def _rope_and_cache_kernel(
    qkv, cos, sin, key_pages, value_pages, slots, norm, queries, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr,
    AT_ONCE: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """For each token, one program for each group of AT_ONCE query heads, and then for each such group of KV heads.

    The first ROTARY channels of a head are two tiles of BLOCK, and any others are one tile of REST.
    """
    wait_for_inputs(PDL)
    HALF: tl.constexpr = ROTARY // 2
    QUERY_PROGRAMS: tl.constexpr = (HEADS + AT_ONCE - 1) // AT_ONCE
    token, program = tl.program_id(0).to(tl.int64), tl.program_id(1)
    is_key = program >= QUERY_PROGRAMS
    first = tl.where(is_key, HEADS + (program - QUERY_PROGRAMS) * AT_ONCE, program * AT_ONCE)
    heads, channels = (first + tl.arange(0, AT_ONCE))[:, None], tl.arange(0, BLOCK)[None, :]
    present = heads < tl.where(is_key, HEADS + KV_HEADS, HEADS)
    source, inside = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE, present & (channels < HALF)
    low = tl.load(source + channels, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + channels, inside, 0.0).to(tl.float32)
    if REST:
        others = ROTARY + tl.arange(0, REST)[None, :]
        in_rest = present & (others < SIZE)
        rest = tl.load(source + others, in_rest, 0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(low * low + high * high, 1)
        if REST:
            squares += tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / SIZE + eps)[:, None]
        low *= scale * tl.load(norm + heads * SIZE + channels, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(norm + heads * SIZE + HALF + channels, inside, 0.0).to(tl.float32)
        if REST:
            rest *= scale * tl.load(norm + heads * SIZE + others, in_rest, 0.0).to(tl.float32)
    cos, sin = cos + token * ROTARY, sin + token * ROTARY
    if is_key:
        at = (tl.load(slots + token) * KV_HEADS + heads - HEADS) * SIZE
        _rotate_and_store(low, high, cos, sin, key_pages + at, channels, inside, HALF)
        for half in tl.static_range(2):
            values = tl.load(source + KV_HEADS * SIZE + half * HALF + channels, inside)
            tl.store(value_pages + at + half * HALF + channels, values, inside)
        if REST:
            tl.store(key_pages + at + others, rest, in_rest)
            tl.store(value_pages + at + others, tl.load(source + KV_HEADS * SIZE + others, in_rest), in_rest)
    else:
        _rotate_and_store(low, high, cos, sin, queries + (token * HEADS + heads) * SIZE, channels, inside, HALF)
        if REST:
            tl.store(queries + (token * HEADS + heads) * SIZE + others, rest, in_rest)


def rope_and_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, key_pages: Tensor, value_pages: Tensor, slots: Tensor, norm: HeadNorm | None
) -> Tensor:
    assert qkv.is_contiguous()
    (tokens, all_heads, size), kv_heads = qkv.shape, key_pages.shape[2]
    heads, (weight, eps) = all_heads - 2 * kv_heads, norm or (None, 0.0)
    queries, rotary = qkv.new_empty(tokens, heads, size), cos.shape[2]
    rest = next_power_of_2(size - rotary) if size > rotary else 0
    launch(
        _rope_and_cache_kernel, (tokens, cdiv(heads, _HEADS_AT_ONCE) + cdiv(kv_heads, _HEADS_AT_ONCE)),
        qkv, cos, sin, key_pages, value_pages, slots, weight, queries, eps,
        heads, kv_heads, size, rotary, _HEADS_AT_ONCE, next_power_of_2(rotary // 2), rest,
    )  # fmt: skip
    return queries


@triton.jit
def _swish_kernel(
    x, out, WIDTH: tl.constexpr, SLOPE: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """x * sigmoid(SLOPE * x). If GATED, x is the first half of a row, and the result multiplies the second half."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    y = tl.load(source, inside, 0.0).to(tl.float32)
    y *= tl.sigmoid(SLOPE * y)
    if GATED:
        y *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    return _swish(gate_up, gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2), slope=1.0, gated=True)


def quick_gelu(x: Tensor) -> Tensor:
    return _swish(x, x, slope=1.702, gated=False)


def _swish(x: Tensor, out: Tensor, slope: float, gated: bool) -> Tensor:
    assert x.is_contiguous()
    rows, width = out.shape
    if width:  # a rank's range of channels may be empty
        launch(_swish_kernel, (rows, cdiv(width, _ACTIVATION_BLOCK)), x, out, width, slope, gated, _ACTIVATION_BLOCK)
    return out
