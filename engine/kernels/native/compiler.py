"""Compiles kernels.cpp for a processor, and keeps the result. It needs no torch, so it can begin before the model."""

import fcntl
import hashlib
import logging
import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from engine.disk_cache import move_into_place, scratch_beside

logger = logging.getLogger(__name__)

T = TypeVar("T")
THIS_PROCESSOR = ("-march=native",)
_SOURCES = Path(__file__).parent
_FLAGS = (
    "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -fPIC "
    "-fvisibility=hidden"
)
_MOST_SECONDS = 300  # the other shards wait for it


class CompilerError(Exception):
    pass


def compiled(target: Sequence[str], folder: Path, load: Callable[[Path], T]) -> T:
    """Returns what `load` makes of the library in `folder`. If that raises OSError, the library is compiled."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split(), *target]
    # The predefined macros name the compiler's version and instruction sets, so different machines can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    name = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode()).hexdigest()[:24]
    path = folder / f"{name}.so"
    with suppress(OSError):
        return load(path)
    with scratch_beside(path) as scratch, path.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):  # a volume without locks costs only a second compilation
            fcntl.flock(lock, fcntl.LOCK_EX)  # shards start together
        with suppress(OSError):
            return load(path)
        logger.info("Compiling the CPU kernels for this processor, once.")
        _run([*command, "-shared", str(_SOURCES / "kernels.cpp"), "-o", str(scratch)])
        with suppress(OSError):  # over NFS, replacing the library of a pod that was quicker would crash that pod
            return load(path)
        move_into_place(scratch, path)
        return load(path)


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
