"""The native kernel for each role of the contract. They take float32, and each token's values must be contiguous."""

from itertools import accumulate

import torch
from torch import Tensor

from engine.kernels.contract import (
    DeltaWeights,
    GatedDelta,
    HeadNorm,
    ImageAttention,
    PagedAttention,
    PagedLayout,
    StateLayout,
)
from engine.kernels.native.library import KINDS, library
from engine.kernels.native.recording import launch

_threads = torch.get_num_threads


def paged(layout: PagedLayout) -> PagedAttention:
    sequences, width = layout.page_table.shape
    tables = [_address(table, torch.int32) for table in (layout.query_starts, layout.kv_lengths, layout.page_table)]

    def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        (tokens, heads, size), kv_heads, kind = q.shape, key_pages.shape[2], key_pages.dtype
        q, out = q.contiguous(), q.new_empty(tokens, heads, size)
        launch(
            library().attend,
            *(_address(q), _address(key_pages, kind), _address(value_pages, kind), KINDS[kind]),
            *(heads * size, kv_heads * size, kv_heads * size),
            *(heads, kv_heads, size, sequences, *tables, width, layout.page_size, out.data_ptr(), _threads()),
        )
        return out

    return attend


def images(lengths: list[int], device: torch.device) -> ImageAttention:
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, heads, size = q.shape
        out = q.new_empty(q.shape)
        launch(
            library().attend,
            *(_address(q[0]), _address(k[0]), _address(v[0]), KINDS[k.dtype], q.stride(0), k.stride(0), v.stride(0)),
            *(heads, heads, size, len(lengths), starts.data_ptr(), None, None, 0, 0, out.data_ptr(), _threads()),
        )
        return out

    return attend


def gated_delta(layout: StateLayout) -> GatedDelta:
    def run(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, conv_states: Tensor, states: Tensor) -> Tensor:
        (_, heads, key_size, value_size), (_, history, channels) = states.shape, conv_states.shape
        key_heads = (channels - heads * value_size) // (2 * key_size)
        out = qkvz.new_empty(len(qkvz), heads * value_size)
        launch(
            library().gated_delta,
            *(_address(qkvz[0]), _address(ba[0]), qkvz.stride(0), ba.stride(0)),
            *(*map(_address, (weights.conv, weights.rate, weights.dt_bias, weights.norm)), weights.eps),
            *(_address(conv_states[0]), _address(states[0]), conv_states.stride(0), states.stride(0)),
            *(key_heads, heads, key_size, value_size, history, len(layout.sources)),
            *(*(_address(table, torch.int32) for table in layout), out.data_ptr(), _threads()),
        )
        return out

    return run


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    inputs = map(_address, (x, residual, weight))
    launch(library().add_rms_norm, *inputs, eps, *x.shape, out.data_ptr(), _threads())
    return out


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    inputs = map(_address, (x, residual, weight, bias))
    launch(library().add_layer_norm, *inputs, eps, *x.shape, out.data_ptr(), _threads())
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    inputs = _address(x[0]), x.stride(0), _address(cos), _address(sin)
    launch(library().rotate, *inputs, *x.shape, out.data_ptr(), _threads())
    return out


def rope_and_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, key_pages: Tensor, value_pages: Tensor, slots: Tensor, norm: HeadNorm | None
) -> Tensor:
    (tokens, all_heads, size), kv_heads = qkv.shape, key_pages.shape[2]
    heads = all_heads - 2 * kv_heads
    out = qkv.new_empty(tokens, heads, size)
    launch(
        library().rope_and_cache,
        *(_address(qkv[0]), qkv.stride(0), *map(_address, (cos, sin, key_pages, value_pages))),
        *(_address(slots, torch.int64), *((_address(norm.weight), norm.eps) if norm else (None, 0))),
        *(tokens, heads, kv_heads, size, cos.shape[2], out.data_ptr(), _threads()),
    )
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, both = gate_up.shape
    out = gate_up.new_empty(rows, both // 2)
    launch(library().silu_mul, _address(gate_up), rows, both // 2, out.data_ptr(), _threads())
    return out


def quick_gelu(x: Tensor) -> Tensor:
    launch(library().quick_gelu, _address(x), *x.shape, _threads())
    return x


def tanh_gelu(x: Tensor) -> Tensor:
    """Overwrites x. This is not a role, since only on a CPU is torch's own kernel slow."""
    launch(library().tanh_gelu, _address(x), *x.shape, _threads())
    return x


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"A native kernel needs dense {dtype}, not {tensor.dtype} with strides {tensor.stride()}.")
    return tensor.data_ptr()
