"""Triton kernels for the elementwise work of a decoder layer. Each replaces several torch kernels with one.

Values are widened to float32 as they are loaded. Each launch is a torch operator, so that it has a shape function
and can be traced.
"""

import torch
import triton
import triton.language as tl

_SILU_BLOCK = 1024


@triton.jit
def _add_rms_norm_kernel(x, residual, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each token."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total.to(residual.dtype.element_ty), inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + at, (normed * tl.load(weight + columns, inside).to(tl.float32)).to(out.dtype.element_ty), inside)


@torch.library.custom_op("qwen2vl::add_rms_norm", mutates_args=["residual"])
def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    assert x.is_contiguous()
    assert residual.is_contiguous()
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    warps = 4 if block <= 2048 else 8
    _add_rms_norm_kernel[(len(x),)](x, residual, weight, out, eps, x.shape[1], block, num_warps=warps)
    return out


@triton.jit
def _rope_and_cache_kernel(
    qkv, cos, sin, key_pages, value_pages, slots, queries,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each token and each query or key head. A key's program also copies the value."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, BLOCK)
    inside = channels < SIZE
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(source + channels, inside).to(tl.float32)
    partner = tl.load(source + (channels + SIZE // 2) % SIZE, inside).to(tl.float32)
    angles = token * SIZE + channels
    rotated = (x * tl.load(cos + angles, inside) + partner * tl.load(sin + angles, inside)).to(qkv.dtype.element_ty)
    if head < HEADS:
        tl.store(queries + (token * HEADS + head) * SIZE + channels, rotated, inside)
    else:
        at = (tl.load(slots + token) * KV_HEADS + head - HEADS) * SIZE + channels
        tl.store(key_pages + at, rotated, inside)
        tl.store(value_pages + at, tl.load(source + KV_HEADS * SIZE + channels, inside), inside)


@torch.library.custom_op("qwen2vl::rope_and_cache", mutates_args=["key_pages", "value_pages"])
def rope_and_cache(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    assert all(tensor.is_contiguous() for tensor in (qkv, cos, sin, key_pages, value_pages, slots))
    queries, kv_heads = _empty_queries(qkv, cos, sin, key_pages), key_pages.shape[2]
    tokens, heads, size = queries.shape
    _rope_and_cache_kernel[(tokens, heads + kv_heads)](
        qkv, cos, sin, key_pages, value_pages, slots, queries,
        heads, kv_heads, size, triton.next_power_of_2(size), num_warps=1,
    )  # fmt: skip
    return queries


@triton.jit
def _silu_mul_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), inside)


@torch.library.custom_op("qwen2vl::silu_mul", mutates_args=[])
def silu_mul(gate_up: torch.Tensor) -> torch.Tensor:
    assert gate_up.is_contiguous()
    out = _empty_half(gate_up)
    tokens, width = out.shape
    if width:  # a rank's range of channels may be empty
        _silu_mul_kernel[(tokens, triton.cdiv(width, _SILU_BLOCK))](gate_up, out, width, _SILU_BLOCK)
    return out


def _empty_queries(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, key_pages: torch.Tensor, *_: torch.Tensor
) -> torch.Tensor:
    return qkv.new_empty(len(qkv), qkv.shape[1] - 2 * key_pages.shape[2], qkv.shape[2])


def _empty_half(gate_up: torch.Tensor) -> torch.Tensor:
    return gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)


add_rms_norm.register_fake(lambda x, *_: torch.empty_like(x))
rope_and_cache.register_fake(_empty_queries)
silu_mul.register_fake(_empty_half)
