"""What this machine can do: how fast it reads memory, and which dtype torch multiplies fastest."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.functional import linear

from engine.checkpoint.spec import TextSpec

_BUFFER_BYTES = 2**30  # far more than any cache holds
_PROBE_BYTES = 2**28


def read_bandwidth() -> float:
    """Returns bytes per second with every core. It takes the best of several ways to read, as each is a lower bound."""
    flat = torch.from_numpy(np.ones(_BUFFER_BYTES // 4, np.float32))  # NumPy asks for huge pages, and torch does not
    ways: list[Callable[[], object]] = [flat.sum, flat.max, partial(torch.dot, *flat.chunk(2))]
    for width in (1024, 4096, 65536):  # a matrix is read several rows at a time, which keeps more reads in flight
        for dtype in (torch.float32, torch.bfloat16):
            matrix = flat.view(dtype).view(-1, width)
            ways.append(partial(linear, torch.ones(1, width, dtype=dtype), matrix))
    return flat.nbytes / min(_seconds(way) for way in ways for _ in range(3))


def fastest_dtype(text: TextSpec, rows: int) -> str:
    """Times matmuls of `rows` rows with the MLP's matrices. A whole prefill in a slow dtype could take minutes."""
    seconds = {}
    for name in ("float32", "bfloat16", "float16"):
        dtype = getattr(torch, name)
        matrix = torch.randn(text.mlp_size, text.hidden_size).to(dtype)
        # With few rows the time goes to reading, so each product gets a matrix that has left the cache.
        count = 5 if rows > 8 else max(5, _PROBE_BYTES // matrix.nbytes)
        inputs, matrices = torch.randn(rows, text.hidden_size).to(dtype), [matrix.clone() for _ in range(count)]
        seconds[name] = min(_seconds(partial(linear, inputs, each)) for each in matrices[: max(5, count // 2)])
    return min(seconds, key=lambda name: seconds[name])


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
