"""What the decode and prefill kernels of Gated DeltaNet share: runs of chunks, the gates and the convolution state."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from engine import types
from engine.kernels.triton.launch import MIN_DOT, next_power_of_2

CONTINUED = tl.constexpr(types.CONTINUED)
# Triton recompiles a kernel when an argument's alignment changes, and these are slices of one buffer.
LAYOUT_ARGUMENTS = ["query_starts", "sources", "targets", "chunks"]


def sizes(conv_states: Tensor, states: Tensor) -> dict[str, Any]:
    """The constants that most of the kernels take. KEYS and VALUES are the sizes of a tile that holds a head."""
    assert conv_states.is_contiguous()
    assert states.is_contiguous()
    _, heads, key_size, value_size = states.shape
    return {
        "KEY_HEADS": (conv_states.shape[2] - heads * value_size) // (2 * key_size),
        "HEADS": heads,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "KEYS": max(MIN_DOT, next_power_of_2(key_size)),
        "VALUES": max(MIN_DOT, next_power_of_2(value_size)),
    }


@triton.jit
def end_of_run(sources, chunk, chunks):
    """The first chunk after `chunk` that does not continue it."""
    end = chunk + 1
    while tl.load(sources + end, end < chunks, 0) == CONTINUED:
        end += 1
    return end


@triton.jit
def gates(ba, rate, dt_bias, head, present, HEADS: tl.constexpr):
    """The write strength and the log of the decay, for the rows that `ba` points at. An absent row changes nothing."""
    b = tl.load(ba + head, present, 0.0).to(tl.float32)
    a = tl.load(ba + HEADS + head, present, 0.0).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    return tl.where(present, 1.0 / (1.0 + tl.exp(-b)), 0.0), tl.where(present, -tl.load(rate + head) * softplus, 0.0)


@triton.jit
def load_past(conv_states, source, channels, inside, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """The convolution's inputs from before a run, as a ring [TAPS, channels] in which token t has row t mod WIDTH.

    They stay in registers, because the run may overwrite the slot that they came from.
    """
    rows = tl.arange(0, TAPS)[:, None]
    at = (source.to(tl.int64) * (WIDTH - 1) + rows - 1) * CHANNELS + channels[None, :]
    return tl.load(conv_states + at, (source >= 0) & (rows > 0) & (rows < WIDTH) & inside[None, :], 0.0)


@triton.jit
def advance_ring(
    past, inputs, seen, conv_states, target, channels, inside,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Returns the ring after `seen` tokens of the run that starts at `inputs`, and the tap that each of its rows meets.

    Unless `target` is negative, this also writes the convolution state to that slot.
    """
    rows = tl.arange(0, TAPS)[:, None]
    age, inside = (seen - 1 + WIDTH - rows) % WIDTH, (rows < WIDTH) & inside[None, :]
    new = tl.load(inputs + (seen - 1 - age).to(tl.int64) * STRIDE + channels[None, :], inside & (age < seen), 0.0)
    ring, tap = tl.where(age < seen, new.to(tl.float32), past), WIDTH - 1 - age
    at = (target.to(tl.int64) * (WIDTH - 1) + tap - 1) * CHANNELS + channels[None, :]
    tl.store(conv_states + at, ring, inside & (target >= 0) & (tap > 0))
    return ring, tap
