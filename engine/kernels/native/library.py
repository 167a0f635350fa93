"""Loads the kernels that `compiler` makes for this processor."""

import ctypes
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch  # before the library, which then shares its OpenMP threads

from engine.disk_cache import cache_folder
from engine.kernels.native.compiler import THIS_PROCESSOR, compiled

_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_int64, "f": ctypes.c_float, "t": ctypes.c_int}
_SIGNATURES = {
    "matmul": "ppnnpt",
    "attend": "pppnnnnnnnnpppnnpt",
    "gated_delta": "ppnnppppfppnnnnnnnnppppt",
    "add_rms_norm": "pppfnnpt",
    "add_layer_norm": "ppppfnnpt",
    "rotate": "pnppnnnpt",
    "rope_and_cache": "pnppppppfnnnnnpt",
    "silu_mul": "pnnpt",
    "tanh_gelu": "pnnt",
    "quick_gelu": "pnnt",
}
# As in formats.h.
KINDS: dict[torch.dtype | str, int] = {
    **{torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3},
    **{"int4": 4, "int8": 5, "table4": 6, "fp8": 7, torch.float8_e4m3fn: 7, torch.float8_e5m2: 8},
}


class Matrix(ctypes.Structure):
    """As in formats.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "rows", "columns", "row_bytes", "row_scales", "group_shift")),
        *((name, ctypes.c_void_p) for name in ("data", "scales", "bias", "group_scales", "table")),
    )


@cache
def library() -> ctypes.CDLL:
    """Raises if it cannot be built."""
    return build(THIS_PROCESSOR)


def build(target: Sequence[str]) -> ctypes.CDLL:
    with suppress(OSError):  # the home folder is missing, read-only or mounted noexec
        return compiled(target, cache_folder(), _open)
    with tempfile.TemporaryDirectory() as folder:
        return compiled(target, Path(folder), _open)


def _open(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return loaded
