"""Autotuning: times each kernel's launch settings on the GPU, and caches the fastest for later starts."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch
import triton

from engine.disk_cache import cache_folder, write_whole
from engine.kernels.triton.launch import compile_only

logger = logging.getLogger(__name__)

Tuned = TypeVar("Tuned", bound=tuple[int, ...])

_ROUNDING = 0.03  # the largest relative error of any row of a candidate's result, against the first candidate's
_REPEATS = 7
_HEAD_START_CYCLES = 5_000_000  # a few milliseconds

_chosen: dict[str, int] = {}  # by key, the index of a candidate
_timing = False


def tuned(key: str, candidates: Sequence[Tuned], run: Callable[[Tuned], torch.Tensor]) -> torch.Tensor:
    """Call `run` with the fastest settings for `key`. If untuned it uses the first, which must work on any GPU.

    `run` must not change its inputs, since it is called many times inside `tuning`.
    """
    if _timing and key not in _chosen:
        _chosen[key] = _fastest(candidates, run)
        logger.debug("Tuned %s: %s", key, candidates[_chosen[key]])
    return run(candidates[_chosen.get(key, 0)])


@contextmanager
def tuning(device: torch.device) -> Iterator[None]:
    """Inside this, a kernel that has no stored settings for its shapes is timed on the inputs that it is given."""
    global _timing
    path = _path(device)
    _chosen.update(_read(path))
    known, _timing = len(_chosen), os.environ.get("QWEN2VL_TUNING") != "0"
    try:
        yield
    finally:
        _timing = False
    if len(_chosen) > known:
        logger.info("Tuned %d kernel shapes for this card. Later starts read them from %s.", len(_chosen) - known, path)
        with suppress(OSError):  # with a read-only home, each start tunes again
            write_whole(path, json.dumps(_read(path) | _chosen, indent=1).encode())  # other shards write it too


def _fastest(candidates: Sequence[Tuned], run: Callable[[Tuned], torch.Tensor]) -> int:
    if len(candidates) == 1:
        return 0
    _compile_in_parallel(candidates, run)
    expected, times = run(candidates[0]).to(torch.float32, copy=True), {}
    for index, settings in enumerate(candidates):
        try:
            run(settings).fill_(torch.nan)  # or a row that is never written would hold an earlier candidate's result
            errors = (run(settings).float() - expected).norm(dim=-1)
        except Exception as problem:  # usually more shared memory than this card has
            logger.debug("%s cannot run: %s", settings, problem)
            continue
        if not index or (errors <= _ROUNDING * expected.norm(dim=-1)).all():
            times[index] = _milliseconds(partial(run, settings))
    return min(times, key=times.__getitem__)


def _milliseconds(run: Callable[[], object]) -> float:
    """Time `run`. The GPU sleeps while all runs are queued, or we would measure Python's launch overhead."""
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    filler = torch.zeros(cache_bytes // 2, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)]
    torch.cuda._sleep(_HEAD_START_CYCLES)
    for start, end in events:
        filler.sum()  # flush the L2 cache, since a real step finds no weights in it
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in events)


def _compile_in_parallel(candidates: Sequence[Tuned], run: Callable[[Tuned], torch.Tensor]) -> None:
    token = compile_only.set(True)
    try:
        with ThreadPoolExecutor(len(candidates)) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            for settings in candidates:
                run(settings)
    finally:
        compile_only.reset(token)


def _path(device: torch.device) -> Path:
    """The file's name hashes the GPU, Triton's version and this folder's source, so machines can share a cache."""
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    name = hashlib.sha256(repr((torch.cuda.get_device_name(device), triton.__version__, sources)).encode()).hexdigest()
    return cache_folder() / f"{name[:24]}.json"


def _read(path: Path) -> dict[str, int]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}
