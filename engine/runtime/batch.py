"""The one builder of model inputs: serving, memory profiling and graph capture all go through it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from engine.kernels.contract import PagedLayout
from engine.model.text import Batch
from engine.runtime.transfer import upload
from engine.types import SCRATCH_PAGE, Chunk, IntArray, StepPlan, pages_for

_PADDING = Chunk("", start=0, length=1, pages=[SCRATCH_PAGE], placements=[], samples=False)


class PackedBatch(NamedTuple):
    """A step's integers in one array, so that they reach the device in one copy."""

    values: IntArray
    sizes: list[int]  # of the fields in `values`
    max_query_length: int
    max_kv_length: int
    page_size: int

    def view(self, buffer: torch.Tensor, images: list[tuple[int, torch.Tensor]]) -> Batch:
        """The batch whose tensors are views of `buffer`, a copy of `values` on the device."""
        token_ids, positions, slots, query_starts, kv_starts, kv_lengths, table = buffer.split(self.sizes)
        bounds = (self.max_query_length, self.max_kv_length, self.page_size)
        layout = PagedLayout(query_starts, kv_starts, kv_lengths, table.view(len(kv_lengths), -1), *bounds)
        return Batch(token_ids, positions.view(-1, 3), slots, layout, images)


class BatchBuilder:
    def __init__(self, vocab_size: int, num_pages: int, page_size: int) -> None:
        self.vocab_size, self._num_pages, self._page_size = vocab_size, num_pages, page_size

    def build(self, plan: StepPlan, features: Mapping[str, torch.Tensor], device: torch.device) -> Batch:
        packed = self.pack(plan)
        return packed.view(upload(packed.values, device), _place_images(plan, features))

    def pack(self, plan: StepPlan, pad_to: int = 0, max_kv_length: int = 0) -> PackedBatch:
        """For static buffers, `pad_to` fixes the number of sequences and `max_kv_length` the page table's width."""
        padding = max(0, pad_to - len(plan.chunks))
        chunks = plan.chunks + [_PADDING] * padding
        lengths = np.array([chunk.length for chunk in chunks])
        kv_lengths = np.array([chunk.start for chunk in chunks]) + lengths
        query_starts, kv_starts = _running_sum(lengths), _running_sum(kv_lengths)
        max_kv_length = max_kv_length or int(kv_lengths.max())

        table = np.full((len(chunks), pages_for(max_kv_length, self._page_size)), SCRATCH_PAGE)
        for row, chunk in zip(table, chunks, strict=True):
            used = pages_for(chunk.start + chunk.length, self._page_size)
            row[:used] = chunk.pages[:used]
        sequence = np.repeat(np.arange(len(chunks)), lengths)  # [T]
        index = np.arange(len(sequence)) + (kv_lengths - query_starts[1:])[sequence]  # within its sequence
        slots = table[sequence, index // self._page_size] * self._page_size + index % self._page_size

        # On a GPU a bad index surfaces later, as an error in some unrelated kernel.
        _check_range("token id", plan.token_ids, self.vocab_size)
        _check_range("page", table, self._num_pages + 1)
        zeros = np.zeros(padding, dtype=np.int32)
        fields = [
            np.concatenate([plan.token_ids, zeros]),
            np.concatenate([plan.positions.ravel(), zeros.repeat(3)]),
            *(slots, query_starts, kv_starts, kv_lengths, table.ravel()),
        ]
        values = np.concatenate(fields, dtype=np.int32)
        return PackedBatch(values, [len(field) for field in fields], int(lengths.max()), max_kv_length, self._page_size)


def _place_images(plan: StepPlan, features: Mapping[str, torch.Tensor]) -> list[tuple[int, torch.Tensor]]:
    placed, first_row = [], 0
    for chunk in plan.chunks:
        for key, image_row, chunk_row, length in chunk.placements:
            placed.append((first_row + chunk_row, features[key].narrow(0, image_row, length)))
        first_row += chunk.length
    return placed


def _running_sum(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def _check_range(what: str, values: np.ndarray, end: int) -> None:
    if values.min() < 0 or values.max() >= end:
        raise IndexError(f"A {what} is outside 0 to {end - 1}.")
