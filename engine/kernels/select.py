"""Choosing, for each role, the first kernel that passes its self-check on every rank."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import distributions
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import torch

from engine.config import FLASH_PAGE_SIZE, AttentionBackend
from engine.errors import SetupError
from engine.kernels.contract import Kernels
from engine.kernels.precision import native_problem
from engine.kernels.self_check import Shapes, attempt, check_kernel
from engine.kernels.torch.fp8_cache import casting_to_cache_dtype

logger = logging.getLogger(__name__)

PLAIN, NATIVE, TRITON = "torch", "native", "triton"
_FLASH, _READ_THE_CACHE = ("flash-attn", "torch-flash"), ("decode", "prefill")
DELTA_ROLES = ("delta_decode", "delta_prefill")

# Best first. Triton's attention allows small pages, reads lengths on the device, and uses Hopper's instructions.
CANDIDATES = {
    "decode": {
        TRITON: "triton.paged_attention:paged",
        "flash-attn": "flash.package:decode",
        "torch-flash": "flash.builtin:paged",
        NATIVE: "native.ops:paged",
        PLAIN: "torch.attention:paged",
    },
    "prefill": {
        TRITON: "triton.paged_attention:paged",
        "flash-attn": "flash.package:prefill",
        "torch-flash": "flash.builtin:paged",
        NATIVE: "native.ops:paged",
        PLAIN: "torch.attention:paged",
    },
    "images": {
        TRITON: "triton.image_attention:images",
        "flash-attn": "flash.package:images",
        "torch-flash": "flash.builtin:images",
        NATIVE: "native.ops:images",
        PLAIN: "torch.attention:images",
    },
    **{
        role: {TRITON: f"triton.elementwise:{role}", NATIVE: f"native.ops:{role}", PLAIN: f"torch.ops:{role}"}
        for role in ("add_rms_norm", "add_layer_norm", "rope_and_cache", "silu_mul", "rotate", "quick_gelu")
    },
    "sample": {TRITON: "triton.sampling:sample", PLAIN: "torch.sampling:sample"},
    "delta_decode": {
        TRITON: "triton.delta_decode:delta_decode",
        NATIVE: "native.ops:gated_delta",
        PLAIN: "torch.gated_delta:gated_delta",
    },
    "delta_prefill": {
        TRITON: "triton.delta_prefill:delta_prefill",
        NATIVE: "native.ops:gated_delta",
        PLAIN: "torch.gated_delta:gated_delta",
    },
}


def usable_back_ends(device: torch.device, dtype: torch.dtype, role: str = "decode") -> set[str]:
    """The back ends that should work here. If one of them then fails its check, that deserves a warning."""
    if device.type == "cpu":
        return {PLAIN, NATIVE} if dtype == torch.float32 and not native_problem() else {PLAIN}
    ampere = torch.cuda.get_device_capability(device) >= (8, 0)
    flash = ampere and dtype != torch.float32
    usable = {
        "flash-attn": flash and _has_flash_attn_2(),
        "torch-flash": flash and torch.__version__ >= "2.13",  # older ones may lack its paged arguments
        # Before Ampere, Triton uses no tensor cores, and without them large tiles spill registers.
        TRITON: find_spec("triton") and (ampere or role not in ("prefill", "images")),
    }
    return {PLAIN, *(name for name, yes in usable.items() if yes)}


def _has_flash_attn_2() -> bool:
    """Check the distribution, since flash-attn-4 installs a different interface under the same module name."""
    return any(found.version.startswith("2.") for found in distributions(name="flash-attn"))


def page_size_for(kernels: Kernels, preferred: int) -> int:
    return FLASH_PAGE_SIZE if any(kernels.back_ends[role] in _FLASH for role in _READ_THE_CACHE) else preferred


def select_kernels(
    forced: AttentionBackend,
    shapes: Shapes,
    device: torch.device,
    dtype: torch.dtype,
    everyone: Callable[[bool], bool],
) -> Kernels:
    """`everyone` is a collective that says whether all ranks passed True, so every rank makes the same choice."""
    chosen, fell_back = {}, False
    for role, candidates in CANDIDATES.items():
        if role in DELTA_ROLES and not shapes.delta:
            continue
        usable = {PLAIN} if forced == PLAIN else usable_back_ends(device, dtype, role)
        for name in [forced] if forced in candidates else candidates:
            if shapes.cache_dtype and role in _READ_THE_CACHE and name in _FLASH:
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
    if shapes.cache_dtype:
        return replace(kernels, rope_and_cache=casting_to_cache_dtype(kernels.rope_and_cache))
    return kernels


def load_kernels(back_ends: dict[str, str], fell_back: bool = False) -> Kernels:
    kernels = {role: load_kernel(role, name) for role, name in back_ends.items()}
    return Kernels(**kernels, back_ends=back_ends, fell_back=fell_back)


def describe(kernels: Kernels) -> str:
    names = dict.fromkeys(kernels.back_ends.values())
    roles = {name: ", ".join(role for role, used in kernels.back_ends.items() if used == name) for name in names}
    return "; ".join(f"{name} for {roles[name]}" for name in names)


def find_problem(role: str, name: str, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> str | None:
    shapes = shapes._replace(page_size=FLASH_PAGE_SIZE) if name in _FLASH else shapes
    return attempt(lambda: check_kernel(role, load_kernel(role, name), load_kernel(role, PLAIN), shapes, device, dtype))


def load_kernel(role: str, name: str) -> Any:
    return resolve_name(f"engine.kernels.{CANDIDATES[role][name]}")
