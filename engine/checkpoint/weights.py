"""Reading slices of tensors from safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from engine.checkpoint.layout import Shapes, check_layout, published_name
from engine.checkpoint.progress import Progress
from engine.checkpoint.spec import ModelSpec
from engine.errors import SetupError

if TYPE_CHECKING:
    import torch


class Weights:
    """The tensors of a checkpoint. Opening it reads only the files' headers, and checks them against the spec."""

    def __init__(self, files: list[Path], spec: ModelSpec) -> None:
        self._where: dict[str, tuple[Path, str]] = {}
        shapes: Shapes = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for stored in file.keys():  # noqa: SIM118 (not a dict)
                        name = published_name(stored)
                        self._where[name] = path, stored
                        shapes[name] = tuple(file.get_slice(stored).get_shape())
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{path} is cut off or is not a safetensors file: {error}") from None
        check_layout(spec, shapes)
        self._unread = set(shapes)
        self._progress = Progress()

    def __contains__(self, name: str) -> bool:
        return name in self._where

    def read(self, name: str, part: range | None = None, dim: int = 0) -> torch.Tensor:
        """A tensor, or just `part` of its dimension `dim`, in the stored dtype. It may be a view of the file."""
        path, stored = self._where[name]
        # Mapped anew for each tensor, so that file pages do not stay resident beside the loaded weights.
        with safe_open(path, "pt") as file:
            if part is None:
                tensor = file.get_tensor(stored)
            else:
                wanted = slice(part.start, part.stop) if part else slice(0, 0)
                tensor = file.get_slice(stored)[(*[slice(None)] * dim, wanted)]
        self._unread.discard(name)
        self._progress.report("Loading weights: %.0f%%", 100 - 100 * len(self._unread) / len(self._where))
        return tensor
