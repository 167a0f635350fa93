"""Makes importing Serve cheaper. Six processes do it, which is most of what a start of `qwen2vl serve` costs."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def make_imports_quick() -> None:
    # At the default of 700, collections take about a quarter of the time of imports, and find next to nothing.
    gc.set_threshold(50_000)
    # If the `batch` extra has brought pandas, Serve imports it only to be able to send a DataFrame as JSON.
    sys.modules.setdefault("pandas", None)  # type: ignore[arg-type]


@contextmanager
def quick_imports() -> Iterator[None]:
    """For a process that may be somebody else's program, and so is left as it was."""
    thresholds = gc.get_threshold()
    make_imports_quick()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if sys.modules["pandas"] is None:
            del sys.modules["pandas"]
