"""The one place from which Triton kernels are launched, and what they need to know about the card."""

from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MIN_DOT = 16  # the smallest inner dimension that `tl.dot` accepts

compile_only = ContextVar("compile_only", default=False)


class Card(NamedTuple):
    capability: int  # 90 for sm_90, and 0 in Triton's interpreter
    multiprocessors: int


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(0, 2)
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **settings: Any) -> None:
    """Every kernel takes `PDL`, and must begin with `wait_for_inputs(PDL)`."""
    pdl = card(first.device).capability >= 90
    kernel.run(first, *args, PDL=pdl, launch_pdl=pdl, grid=grid, warmup=compile_only.get(), **settings)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Programmatic dependent launch: from Hopper on, a kernel is started while the one before it still runs.

    That hides the launch, which is much of the time of a decode step's small kernels.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` takes microseconds per call, because it is wrapped so that kernels can call it too."""
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
