"""What the engine does on the card while it serves: what it compiles, whether it waits, and which kernels run."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import triton
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


@contextmanager
def compilations() -> Iterator[list[str]]:
    """The names of the Triton kernels that are compiled meanwhile, or loaded from Triton's cache."""
    names: list[str] = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name)
        yield names


@contextmanager
def no_waiting() -> Iterator[None]:
    """Make torch raise on any operator that syncs with the GPU. Waiting for an event, as downloads do, is allowed."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@dataclass
class Timeline:
    seconds: Counter[str] = field(default_factory=Counter)  # by kernel
    calls: Counter[str] = field(default_factory=Counter)

    @property
    def busy_seconds(self) -> float:
        return sum(self.seconds.values())

    def table(self, count: int = 10) -> str:
        lines = ["| Kernel | Share of the card's time | Calls | Mean, µs |", "| --- | --- | --- | --- |"]
        for name, seconds in self.seconds.most_common(count):
            calls = self.calls[name]
            lines.append(f"| `{name}` | {seconds / self.busy_seconds:.1%} | {calls:,} | {seconds / calls * 1e6:.1f} |")
        return "\n".join(lines)


@contextmanager
def timeline() -> Iterator[Timeline]:
    """Yields a timeline that is filled in on exit. Where kernels overlap, the earlier one is charged the time."""
    found = Timeline()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        yield found
        torch.cuda.synchronize()
    assert profiler.profiler
    events = [event for event in profiler.profiler.kineto_results.events() if event.device_type() == DeviceType.CUDA]
    covered = 0
    for start, end, name in sorted((event.start_ns(), event.end_ns(), event.name()) for event in events):
        name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)[:60]
        found.seconds[name] += max(0, end - max(start, covered)) / 1e9  # type: ignore[assignment]
        found.calls[name] += 1
        covered = max(covered, end)
