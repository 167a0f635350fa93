"""The one builder of model inputs: serving, memory profiling and graph capture all go through it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.kernels.contract import PagedLayout
from engine.model.text import Batch
from engine.runtime.transfer import upload
from engine.types import SCRATCH_PAGE, Admission, IntArray, NewPages, StepPlan, pages_for


class PackedBatch(NamedTuple):
    """A step's integers in one array, so that they reach the device in one copy."""

    values: IntArray
    sizes: list[int]  # of the fields in `values`
    max_query_length: int
    max_kv_length: int
    page_size: int

    def view(self, buffer: torch.Tensor, images: list[tuple[int, torch.Tensor]]) -> Batch:
        """The batch whose tensors are views of `buffer`, a copy of `values` on the device."""
        token_ids, positions, slots, query_starts, kv_starts, kv_lengths, table, adapters = buffer.split_with_sizes(
            self.sizes
        )
        bounds = (self.max_query_length, self.max_kv_length, self.page_size)
        layout = PagedLayout(query_starts, kv_starts, kv_lengths, table.view(len(kv_lengths), -1), *bounds)
        return Batch(
            token_ids, positions.view(-1, 3), slots, layout, images, adapters[:, None] if self.sizes[-1] else None
        )


class BatchBuilder:
    """It keeps each seat's adapter and pages, so that plans need carry only the new ones."""

    def __init__(self, vocab_size: int, num_pages: int, page_size: int, adapters: Sequence[str] = ()) -> None:
        self.adapter_numbers = {name: number for number, name in enumerate([None, *adapters])}
        self._adapters: dict[int, int] = {}  # by seat
        self.vocab_size, self._num_pages, self._page_size = vocab_size, num_pages, page_size
        self._pages = np.full((1, 1), SCRATCH_PAGE, np.int32)  # [seats, pages], grown as needed

    def seat(self, admitted: list[Admission]) -> None:
        self._adapters |= {new.seat: self.adapter_numbers[new.adapter] for new in admitted}

    def build(self, plan: StepPlan, features: Mapping[str, torch.Tensor], device: torch.device) -> Batch:
        packed = self.pack(plan)
        images = [(row, features[key].narrow(0, first, length)) for key, first, row, length in plan.placements]
        return packed.view(upload(packed.values, device), images)

    def pack(self, plan: StepPlan, pad_to: int = 0, max_kv_length: int = 0) -> PackedBatch:
        """For static buffers, `pad_to` fixes the number of sequences and `max_kv_length` the page table's width."""
        for new in plan.new_pages:
            self._record(new)
        # On a GPU a bad index surfaces later, as an error in some unrelated kernel.
        _check_range("token id", plan.token_ids, self.vocab_size)

        seats, starts, lengths, _ = plan.chunks.T
        token_ids, positions = plan.token_ids, plan.positions.ravel()
        if (padding := pad_to - len(seats)) > 0:  # sequences of one token, on the scratch page
            zeros = np.zeros(padding, np.int32)
            starts, lengths = np.concatenate([starts, zeros]), np.concatenate([lengths, zeros + 1])
            token_ids, positions = np.concatenate([token_ids, zeros]), np.concatenate([positions, zeros.repeat(3)])
        kv_lengths = starts + lengths
        query_starts, kv_starts = _running_sum(lengths), _running_sum(kv_lengths)
        max_kv_length = max_kv_length or int(kv_lengths.max())

        table = np.full((len(lengths), pages_for(max_kv_length, self._page_size)), SCRATCH_PAGE, np.int32)
        known = self._pages[seats, : table.shape[1]]
        table[: len(seats), : known.shape[1]] = known
        sequence = np.arange(len(lengths)).repeat(lengths)  # [T]
        index = np.arange(len(sequence)) + (starts - query_starts[:-1])[sequence]  # within its sequence
        page, offset = np.divmod(index, self._page_size)
        slots = table[sequence, page] * self._page_size + offset

        fields = [token_ids, positions, slots, query_starts, kv_starts, kv_lengths, table.ravel()]
        fields.append(self._adapters_of(seats, lengths, static=bool(pad_to)))
        values = np.concatenate(fields, dtype=np.int32)
        return PackedBatch(values, [len(field) for field in fields], int(lengths.max()), max_kv_length, self._page_size)

    def _adapters_of(self, seats: IntArray, lengths: IntArray, static: bool) -> IntArray:
        """[T], or empty if the step can do without. A graph cannot, since it serves every later step."""
        numbers = np.zeros(len(lengths), np.int32)
        if len(self.adapter_numbers) == 1:
            return numbers[:0]
        numbers[: len(seats)] = [self._adapters.get(seat, 0) for seat in seats.tolist()]
        return numbers.repeat(lengths) if static or numbers.any() else numbers[:0]

    def _record(self, new: NewPages) -> None:
        if min(new.pages) < 0 or max(new.pages) > self._num_pages:
            raise IndexError(f"A page is outside 0 to {self._num_pages}.")
        end, (seats, width) = new.first + len(new.pages), self._pages.shape
        if new.seat >= seats or end > width:
            more = (0, new.seat + 1 if new.seat >= seats else 0), (0, end if end > width else 0)
            self._pages = np.pad(self._pages, more, constant_values=SCRATCH_PAGE)
        if not new.first:
            self._pages[new.seat] = SCRATCH_PAGE
        self._pages[new.seat, new.first : end] = new.pages


def _running_sum(lengths: IntArray) -> IntArray:
    sums = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=sums[1:])
    return sums


def _check_range(what: str, values: np.ndarray, end: int) -> None:
    if values.min() < 0 or values.max() >= end:
        raise IndexError(f"A {what} is outside 0 to {end - 1}.")
