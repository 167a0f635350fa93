"""The folder of what one start works out and later starts reuse. Pods on different machines may share it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    """A file's name here must cover all that its content depends on, such as the kind of processor."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qwen2vl")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields a path that no other process uses, and removes it afterwards. Process ids repeat from pod to pod."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def move_into_place(scratch: Path, path: Path) -> None:
    """Readers see the whole file or none of it, even after the machine has lost power."""
    with scratch.open("rb") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


def write_whole(path: Path, data: bytes) -> None:
    with scratch_beside(path) as scratch:
        scratch.write_bytes(data)
        move_into_place(scratch, path)
