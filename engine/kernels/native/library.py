"""Compiles kernels.cpp for this processor, caches the result, and loads it."""

import ctypes
import fcntl
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch  # before the library, which then shares its OpenMP threads

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = (
    "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -fPIC "
    "-fvisibility=hidden"
)
_MOST_SECONDS = 300  # the other shards wait for it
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
    return build(["-march=native"])


def build(target: Sequence[str]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split(), *target]
    # The predefined macros name the compiler's version and instruction sets, so different machines can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    name = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode()).hexdigest()[:24] + ".so"
    with suppress(OSError, RuntimeError):  # the home folder is missing, read-only or mounted noexec
        return _load(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qwen2vl", name), command)
    with tempfile.TemporaryDirectory() as folder:
        return _load(Path(folder, name), command)


class CompilerError(Exception):
    pass


def _load(path: Path, command: list[str]) -> ctypes.CDLL:
    with suppress(OSError):
        return _open(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # shards start together
        with suppress(OSError):
            return _open(path)
        logger.info("Compiling the CPU kernels for this processor, once.")
        unfinished = path.with_suffix(".partial")
        _run([*command, "-shared", str(_SOURCES / "kernels.cpp"), "-o", str(unfinished)])
        return _open(unfinished.replace(path))


def _open(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return loaded


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", input="", timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise CompilerError(f"{command[0]} took over {_MOST_SECONDS} seconds") from None
    except OSError:
        raise CompilerError(f"there is no C++ compiler named {command[0]}; install g++, or set CXX") from None
    if done.returncode:
        raise CompilerError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout
