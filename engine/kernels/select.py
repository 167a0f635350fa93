"""Choosing, for each role, the first kernel that passes its self-check on every rank."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from engine.config import AttentionBackend
from engine.errors import SetupError
from engine.kernels.contract import Kernels
from engine.kernels.narrow_cache import narrowing
from engine.kernels.precision import native_problem
from engine.kernels.self_check import Shapes, attempt, check_kernel

logger = logging.getLogger(__name__)

PLAIN, NATIVE = "torch", "native"
_FLASH, _READ_THE_CACHE = ("flash-attn", "torch-flash"), ("decode", "prefill")

# Best first. For decoding, torch's FlashAttention comes after Triton because it may not split a context.
CANDIDATES = {
    "decode": {
        "flash-attn": "flash_package:decode",
        "triton": "triton_attention:decode",
        "torch-flash": "torch_flash:paged",
        NATIVE: "native.ops:paged",
        PLAIN: "plain_attention:paged",
    },
    "prefill": {
        "flash-attn": "flash_package:prefill",
        "torch-flash": "torch_flash:paged",
        "triton": "triton_attention:prefill",
        NATIVE: "native.ops:paged",
        PLAIN: "plain_attention:paged",
    },
    "images": {
        "flash-attn": "flash_package:images",
        "torch-flash": "torch_flash:images",
        NATIVE: "native.ops:images",
        PLAIN: "plain_attention:images",
    },
    **{
        role: {"triton": f"triton_ops:{role}", NATIVE: f"native.ops:{role}", PLAIN: f"plain_ops:{role}"}
        for role in ("add_rms_norm", "rope_and_cache", "silu_mul")
    },
    **{role: {NATIVE: f"native.ops:{role}", PLAIN: f"plain_ops:{role}"} for role in ("rotate", "quick_gelu")},
}


def usable_back_ends(device: torch.device, dtype: torch.dtype) -> set[str]:
    """Those that ought to work here, so that one which then fails is worth a warning."""
    if device.type == "cpu":
        return {PLAIN, NATIVE} if dtype == torch.float32 and not native_problem() else {PLAIN}
    flash = torch.cuda.get_device_capability(device) >= (8, 0) and dtype != torch.float32
    usable = {
        "flash-attn": flash and find_spec("flash_attn"),
        "torch-flash": flash and torch.__version__ >= "2.13",  # older ones may lack its paged arguments
        "triton": find_spec("triton"),
    }
    return {PLAIN, *(name for name, yes in usable.items() if yes)}


def select_kernels(
    forced: AttentionBackend,
    shapes: Shapes,
    device: torch.device,
    dtype: torch.dtype,
    everyone: Callable[[bool], bool],
) -> Kernels:
    """`everyone` is a collective: whether all ranks passed True. Every rank returns the same choice."""
    usable = {PLAIN} if forced == PLAIN else usable_back_ends(device, dtype)
    chosen, fell_back = {}, False
    for role, candidates in CANDIDATES.items():
        for name in [forced] if forced in candidates else candidates:
            if shapes.narrow_cache and role in _READ_THE_CACHE and name in _FLASH:
                if name == forced:
                    raise SetupError(f"--attention-backend {name} cannot read a cache of --kv-cache-dtype.")
                continue
            if not everyone(name == forced or name in usable):
                continue
            problem = find_problem(role, name, shapes, device, dtype)
            if everyone(problem is None):
                chosen[role] = name
                break
            failure = f"The {name} kernel for {role} failed its check: {problem or 'it failed on another shard'}."
            if name == forced:
                raise SetupError(f"{failure} Try without --attention-backend.")
            logger.warning("FALLBACK: %s Trying the next kernel, which may be slower.", failure)
            fell_back = True
        else:
            raise SetupError(f"No kernel for {role} works on this device in {dtype}.")
    kernels = load_kernels(chosen, fell_back)
    return replace(kernels, rope_and_cache=narrowing(kernels.rope_and_cache)) if shapes.narrow_cache else kernels


def load_kernels(back_ends: dict[str, str], fell_back: bool = False) -> Kernels:
    kernels = {role: load_kernel(role, name) for role, name in back_ends.items()}
    return Kernels(**kernels, back_ends=back_ends, fell_back=fell_back)


def describe(kernels: Kernels) -> str:
    names = dict.fromkeys(kernels.back_ends.values())
    roles = {name: ", ".join(role for role, used in kernels.back_ends.items() if used == name) for name in names}
    return "; ".join(f"{name} for {roles[name]}" for name in names)


def find_problem(role: str, name: str, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> str | None:
    return attempt(lambda: check_kernel(role, load_kernel(role, name), load_kernel(role, PLAIN), shapes, device, dtype))


def load_kernel(role: str, name: str) -> Any:
    return resolve_name(f"engine.kernels.{CANDIDATES[role][name]}")
