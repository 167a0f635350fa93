"""What can be said of this machine's memory without loading torch."""

import os
from contextlib import suppress
from itertools import product
from pathlib import Path

from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.planning.fit import Hardware, fits


def surely_fits_on_the_cpu(config: EngineConfig, spec: ModelSpec, sharers: int) -> bool:
    """Whether a rank fits in its share of the host, whichever dtype and kernels it turns out to use."""
    memory, either = host_memory() // sharers, (False, True)
    ways = product((2, 4), either, either)
    return all(fits(config, spec, Hardware(False, memory, size, 0, copies, native)) for size, copies, native in ways)


def host_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
