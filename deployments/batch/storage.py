"""`Location`: a file or a folder, on a disk or in object storage."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from engine.disk_cache import move_into_place
from engine.errors import SetupError

_READ_AHEAD_BYTES = 2**23


@dataclass(frozen=True)
class Location:
    filesystem: FileSystem
    path: str  # without a URI's credentials, so it may be shown

    @classmethod
    def of(cls, given: str) -> "Location":
        if "://" not in given:
            return cls(LocalFileSystem(), os.path.realpath(os.path.expanduser(given)))
        try:
            filesystem, path = FileSystem.from_uri(given)
        except pyarrow.ArrowInvalid:  # its message would quote the credentials
            raise SetupError(
                "A path is neither a local one nor a valid s3://, gs://, abfs:// or hdfs:// URI."
            ) from None
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def info(self) -> FileInfo:
        return self.filesystem.get_file_info(self.path)

    def files(self) -> dict[str, int]:
        """The size of each file under this folder, by its relative path, in order. A broken link has the size 0."""
        if self.is_local:
            sizes = dict(_walk(self.path)) if os.path.lexists(self.path) else {}
        else:
            found = self.filesystem.get_file_info(FileSelector(self.path, allow_not_found=True, recursive=True))
            sizes = {each.path: each.size for each in found if each.type == FileType.File}
        return {path[len(self.path.rstrip("/")) + 1 :]: sizes[path] for path in sorted(sizes)}

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return file.read_at(file.size() if size is None else size, offset)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(self.filesystem.open_input_file(self.path), _READ_AHEAD_BYTES)

    def write(self, data: bytes) -> None:
        """The file appears whole or not at all. An object store promises that itself."""
        if not self.is_local:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)
            return
        unfinished = Path(self.path).with_name(".unfinished")
        unfinished.write_bytes(data)
        move_into_place(unfinished, Path(self.path))


def _walk(folder: str) -> Iterator[tuple[str, int]]:
    """Arrow's own listing would pass over a broken link in silence."""
    for entry in list(os.scandir(folder)):
        if entry.name != entry.name.encode(errors="replace").decode():
            raise SetupError(f"The name of {entry.path!a} is not UTF-8. Rename it, for example with convmv.")
        if entry.is_symlink() and Path(folder).resolve().is_relative_to(os.path.realpath(entry)):
            yield entry.path, 0  # a link to a folder above it would be followed for ever
        elif entry.is_dir():
            yield from _walk(entry.path)
        else:
            yield entry.path, entry.stat().st_size if entry.is_file() else 0


@contextmanager
def plain_storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"The input or the output cannot be used: {error}") from None
