"""Encoding a step's images, and holding their features until the scheduler frees them."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from engine.kernels.contract import Kernels
from engine.kernels.transfer import upload
from engine.model.vision import VisionEncoder
from engine.parallel.group import Group
from engine.types import Features, Image

# The tensor-parallel encoder does two all-reduces per block, which we assume doubles its time.
_SPLIT_COST = 2


class ImageFeatures(dict[str, torch.Tensor]):
    """The encoder cache: each image's features [tokens, feature size], by image key."""

    def __init__(
        self, split: VisionEncoder | None, whole: VisionEncoder | None, group: Group, feature_size: int
    ) -> None:
        """`split` is this rank's tensor-parallel slice. Given a `whole` encoder too, ranks can each take an image."""
        super().__init__()
        self.split, self.whole, self._group, self._feature_size = split, whole, group, feature_size

    def encode(self, images: list[Image], kernels: Kernels, adapters: Mapping[str | None, int]) -> Callable[[], float]:
        """Encode and store the images. Returns a function that waits for the device and gives the seconds taken."""
        assert self.split, "without an encoder, requests with media are refused before they are scheduled"
        stop = _stopwatch(self.split.device)
        for image in images:
            if image.features is not None:
                self[image.key] = _from_host(image.features, self.split.device, self.split.dtype)
        if not (images := [image for image in images if image.features is None]):
            return stop()
        owners = _owners(images, self._group.size) if self.whole else None
        if self.whole and owners:
            own = [image for image, owner in zip(images, owners, strict=True) if owner == self._group.rank]
            made = iter(self.whole(own, kernels, [adapters[image.adapter] for image in own]) if own else ())
            tokens = [image.num_tokens for image in images]
            joined = torch.zeros((sum(tokens), self._feature_size), dtype=self.split.dtype, device=self.split.device)
            for rows, owner in zip(features := list(joined.split(tokens)), owners, strict=True):
                if owner == self._group.rank:
                    rows.copy_(next(made))
            self._group.all_reduce(joined)  # the other ranks add zeros
        else:
            features = self.split(images, kernels, [adapters[image.adapter] for image in images])
        for image, rows in zip(images, features, strict=True):
            # A view would keep the whole pass's features alive for as long as one image is cached.
            self[image.key] = rows.clone() if len(images) > 1 else rows
        return stop()


def to_host(rows: torch.Tensor) -> Features:
    """A copy, since a view would keep its whole pass's features alive."""
    rows = rows.to("cpu", copy=True)
    return (rows.view(torch.int16) if rows.dtype == torch.bfloat16 else rows).numpy()


def _from_host(features: Features, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """With --dtype auto, an encoder on another kind of card may have chosen another dtype."""
    rows = upload(features, device)
    return (rows.view(torch.bfloat16) if rows.dtype == torch.int16 else rows).to(dtype)


def _owners(images: list[Image], ranks: int) -> list[int] | None:
    """Assign each image, largest first, to the least loaded rank. None if tensor parallelism would be faster."""
    loads, owners = [0] * ranks, [0] * len(images)
    for index in sorted(range(len(images)), key=lambda index: -images[index].num_tokens):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += images[index].num_tokens
    return owners if len(images) > 1 and max(loads) * ranks <= _SPLIT_COST * sum(loads) else None


def _stopwatch(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Start a timer, and return the function that stops it. On a GPU, stopping does not wait for the device."""
    if device.type != "cuda":
        started = time.perf_counter()
        return lambda: partial(float, time.perf_counter() - started)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()

    def seconds() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def stop() -> Callable[[], float]:
        end.record()
        return seconds

    return stop
