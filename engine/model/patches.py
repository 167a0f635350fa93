"""Cuts images into the patches that the vision encoder reads. A token's patches are always adjacent."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from engine.checkpoint.spec import VisionSpec
from engine.kernels.transfer import upload
from engine.types import Image


class Windows(NamedTuple):
    order: np.ndarray  # a permutation of the images' tokens that makes each window's tokens adjacent
    lengths: list[int]  # in patches


def cut(images: list[Image], spec: VisionSpec, frames: int, device: torch.device) -> torch.Tensor:
    """Returns uint8 patches [P, 3, frames * patch * patch]. A still image is repeated to fill the frames."""
    merge, patch, tokens = spec.merge_size, spec.patch_size, [image.num_tokens for image in images]
    patches = torch.empty((sum(tokens), merge, merge, 3, frames, patch, patch), dtype=torch.uint8, device=device)
    for image, own in zip(images, patches.split(tokens), strict=True):
        rows, columns = image.grid
        pixels = upload(image.pixels, device).view(-1, rows, merge, patch, columns, merge, patch, 3)
        own.unflatten(0, image.grid).copy_(pixels.permute(1, 4, 2, 5, 7, 0, 3, 6))
    return patches.flatten(4).flatten(0, 2)


def positions(image: Image, merge: int) -> np.ndarray:
    """[P, 2]: each patch's row and column."""
    row, column, row_in_token, column_in_token = np.indices((*image.grid, merge, merge), np.int32).reshape(4, -1)
    return np.stack([row * merge + row_in_token, column * merge + column_in_token], axis=1)


def learned_positions(table: torch.Tensor, image: Image, spec: VisionSpec) -> torch.Tensor:
    """Returns [P, hidden]: a square table [side * side, hidden], interpolated so its corners meet the image's."""
    (rows, columns), merge, side = image.grid, spec.merge_size, spec.position_table_side
    square = table.view(1, side, side, -1).permute(0, 3, 1, 2)
    interpolated = F.interpolate(square, (rows * merge, columns * merge), mode="bilinear", align_corners=True)[0]
    return interpolated.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0).flatten(0, 3)


def windows(images: list[Image], spec: VisionSpec) -> Windows:
    """Tile each image with square windows from its top left corner. Those at the far edges may be smaller."""
    order, lengths = [], []
    for first, image in zip(accumulate((image.num_tokens for image in images), initial=0), images, strict=False):
        row, column = np.indices(image.grid).reshape(2, -1) // spec.window_side
        window = row * image.grid[1] + column
        order.append(first + window.argsort(kind="stable"))
        lengths += (np.unique(window, return_counts=True)[1] * spec.patches_per_token).tolist()
    return Windows(np.concatenate(order), lengths)
