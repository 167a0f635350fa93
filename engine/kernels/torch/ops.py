"""The elementwise kernels in plain torch: the fallback, and the reference for all other back ends."""

import torch
import torch.nn.functional as F

from engine.kernels.contract import HeadNorm


def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(residual.add_(x).to(weight.dtype), list(weight.shape), weight, eps).to(x.dtype)


def add_layer_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    return F.layer_norm(residual.add_(x), weight.shape, weight, bias, eps)


def normalize_heads(qkv: torch.Tensor, norm: HeadNorm | None) -> None:
    if norm:
        qk = qkv[:, : len(norm.weight)]
        torch.mul(F.rms_norm(qk.to(norm.weight.dtype), [qk.shape[2]], eps=norm.eps), norm.weight, out=qk)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate x [T, heads, head_size], computing in float32."""
    wide = x.float()
    return wide.roll(x.shape[-1] // 2, dims=-1).mul_(sin).addcmul_(wide, cos).to(x.dtype)


def rope_and_cache(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    slots: torch.Tensor,
    norm: HeadNorm | None,
) -> torch.Tensor:
    normalize_heads(qkv, norm)
    kv_heads = key_pages.shape[2]
    rotated, turning = qkv[:, :-kv_heads], cos.shape[2]
    if turning == rotated.shape[2]:
        rotated = rotate(rotated, cos, sin)
    else:
        rotated = torch.cat([rotate(rotated[..., :turning], cos, sin), rotated[..., turning:]], dim=2)
    key_pages.flatten(0, 1).index_copy_(0, slots, rotated[:, -kv_heads:])
    value_pages.flatten(0, 1).index_copy_(0, slots, qkv[:, -kv_heads:])
    return rotated[:, :-kv_heads]


def silu_mul(gate_up: torch.Tensor) -> torch.Tensor:
    width = gate_up.shape[1] // 2
    return F.silu(gate_up[:, :width]).mul_(gate_up[:, width:])


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return (1.702 * x).sigmoid_().mul_(x)
