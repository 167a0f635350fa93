"""Opening a file that a client names, without letting the client out of one folder."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

LONGEST_PATH = 4096


def resolved_inside(folder: str, path: str) -> Path | None:
    """Where `path` leads, after its links and `..`, relative to `folder`. None if that is outside."""
    try:
        return Path(os.path.realpath(path)).relative_to(os.path.realpath(folder)) if len(path) <= LONGEST_PATH else None
    except (OSError, ValueError):
        return None


def open_inside(folder: str, path: str) -> BinaryIO | None:
    """None for every cause of failure, so that a client learns nothing about what lies outside the folder."""
    if (inside := resolved_inside(folder, path)) is None:
        return None
    with ExitStack() as opened:
        descriptor = None
        try:
            # Step by step and through no link, in case one was made since the check. A FIFO must not block.
            for step in (os.path.realpath(folder), *inside.parts):
                descriptor = os.open(step, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
        except OSError:
            return None
        if descriptor is None or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return None
        return open(os.dup(descriptor), "rb")
