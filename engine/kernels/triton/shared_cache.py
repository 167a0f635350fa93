"""Lets pods share Triton's compiled kernels through the cache folder. docs/deployment.md has the two variables.

Triton's own folder is not safe to share over NFS: a pod replaces files that another is reading or has mapped. With
this back end each pod works on its own copies, and any fault of the shared folder only makes it compile again.
"""

from contextlib import suppress

from triton.runtime.cache import RemoteCacheBackend

from engine.disk_cache import cache_folder, write_whole


class SharedFolder(RemoteCacheBackend):
    def __init__(self, key: str) -> None:
        """The key covers the kernel's source, its settings, Triton's version and the kind of GPU."""
        self._folder = cache_folder() / "triton" / key

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        with suppress(OSError):  # all or none, since Triton would take part of a kernel's files for the whole
            return {name: (self._folder / name).read_bytes() for name in filenames}
        return {}

    def put(self, filename: str, data: bytes) -> None:
        with suppress(OSError):
            write_whole(self._folder / filename, data)
