"""The tensors in safetensors files or pickles, each of which can be sliced without reading the rest."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from engine.errors import SetupError

if TYPE_CHECKING:
    import torch

_BYTES_OF_ONE_MAPPING = 2**25


class Stored(NamedTuple):
    shape: tuple[int, ...]
    open: Callable[[], torch.Tensor]  # a view of the file, of which only the pages that are touched are read


def list_tensors(path: Path) -> dict[str, Stored]:
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)


class _Mapping:
    """A memory map that is reopened now and then, so that file pages do not stay resident beside the loaded weights.

    Reopening for every tensor would parse the header each time, and an MoE's header lists tens of thousands.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._served = path, 0
        self._file: Any = None

    def tensor(self, name: str) -> torch.Tensor:
        self._file = self._file or safe_open(self._path, "pt")
        tensor = self._file.get_tensor(name)
        self._served += tensor.nbytes
        if self._served > _BYTES_OF_ONE_MAPPING:
            self._file, self._served = None, 0
        return tensor


def _safetensors(path: Path) -> dict[str, Stored]:
    mapped = _Mapping(path).tensor
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: Stored(tuple(file.get_slice(name).get_shape()), partial(mapped, name)) for name in names}
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is cut off or is not a safetensors file: {error}") from None


def _pickled(path: Path) -> dict[str, Stored]:
    import torch

    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise SetupError(f"{path} holds something other than tensors, and loading it could run code.") from None
    except Exception as error:  # torch raises many types
        raise SetupError(f"{path} is cut off or is not a PyTorch file: {str(error).partition('.')[0]}") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise SetupError(f"{path} must hold tensors by name, and nothing else.")
    return {name: Stored(tuple(tensor.shape), tensor.detach) for name, tensor in tensors.items()}
