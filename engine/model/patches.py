"""From images to the rows that the vision encoder reads. A token's patches are always adjacent."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from engine.checkpoint.spec import VisionSpec
from engine.types import Image


class Windows(NamedTuple):
    order: np.ndarray  # of the images' tokens, such that each window's are adjacent
    lengths: list[int]  # in patches


def cut(image: Image, spec: VisionSpec, mean: torch.Tensor, std: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[P, 3 * frames * patch * patch]. A picture is a still clip."""
    (rows, columns), merge, patch = image.grid, spec.merge_size, spec.patch_size
    shape = (rows, columns, merge, merge, 3, spec.temporal_patch_size, patch, patch)
    patches = torch.empty(shape, dtype=dtype, device=mean.device)
    frames = image.pixels.reshape(-1, rows, merge, patch, columns, merge, patch, 3)
    for frame, times in zip(frames, patches.chunk(len(frames), dim=5), strict=True):
        pixels = torch.tensor(frame).to(mean.device).float().div_(255).sub_(mean).div_(std)
        times.copy_(pixels.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5))
        del pixels  # before the next frame's, so that a video needs no more memory than a picture
    return patches.flatten(4).flatten(0, 3)


def positions(image: Image, merge: int, device: torch.device) -> torch.Tensor:
    """[P, 2]: each patch's row and column."""
    rows, columns = image.grid
    row = torch.arange(rows * merge, device=device).view(rows, 1, merge, 1)
    column = torch.arange(columns * merge, device=device).view(1, columns, 1, merge)
    return torch.stack(torch.broadcast_tensors(row, column), dim=-1).view(-1, 2)


def learned_positions(table: torch.Tensor, image: Image, spec: VisionSpec) -> torch.Tensor:
    """[P, hidden]: a square table [side * side, hidden], stretched from corner to corner of the image."""
    (rows, columns), merge, side = image.grid, spec.merge_size, spec.position_table_side
    square = table.view(1, side, side, -1).permute(0, 3, 1, 2)
    stretched = F.interpolate(square, (rows * merge, columns * merge), mode="bilinear", align_corners=True)[0]
    return stretched.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0).flatten(0, 3)


def windows(images: list[Image], spec: VisionSpec) -> Windows:
    """Squares from each image's top left corner. Those at its far edges may be smaller."""
    order, lengths = [], []
    for first, image in zip(accumulate((image.num_tokens for image in images), initial=0), images, strict=False):
        row, column = np.indices(image.grid).reshape(2, -1) // spec.window_side
        window = row * image.grid[1] + column
        order.append(first + window.argsort(kind="stable"))
        lengths += (np.unique(window, return_counts=True)[1] * spec.patches_per_token).tolist()
    return Windows(np.concatenate(order), lengths)
