"""Builds the model's inputs. Serving, memory profiling and graph capture all use this one builder."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.kernels.contract import PagedLayout, StateLayout
from engine.kernels.transfer import upload
from engine.model.text import Batch
from engine.types import (
    DISCARDED,
    FRESH,
    SCRATCH_PAGE,
    IntArray,
    Limits,
    NewPages,
    NewRequest,
    Readout,
    StepPlan,
    pages_for,
)

_NOTHING = np.empty(0, np.int32)


class Padding(NamedTuple):
    """The fixed sizes of a graph's inputs."""

    tokens: int
    sequences: int
    prefills: int = 0  # the most sequences with several tokens
    adapters: bool = False


class PackedBatch(NamedTuple):
    """A step's integer inputs in one array, so that one copy uploads them all. The token ids come first."""

    values: IntArray
    sizes: list[int]  # of the fields in `values`
    max_query_length: int
    max_kv_length: int
    num_decodes: int
    num_prefills: int


class BatchBuilder:
    """Keeps each request's adapter, and its page table on the device, so that a plan carries only what changed."""

    def __init__(self, vocab_size: int, limits: Limits, device: torch.device, adapters: Sequence[str] = ()) -> None:
        self.adapter_numbers = {name: number for number, name in enumerate([None, *adapters])}
        self.vocab_size, self._limits, self._device = vocab_size, limits, device
        self._scratch_index = limits.max_batch_size  # the request index that padding uses
        self._adapters = np.zeros(self._scratch_index + 1, np.int32)  # by request index
        self._pages = np.zeros((self._scratch_index + 1, pages_for(limits.longest_row, limits.page_size)), np.int32)
        self._page_table = torch.from_numpy(self._pages).to(device)  # on a CPU, the same memory

    def update(self, admitted: list[NewRequest], new_pages: list[NewPages]) -> None:
        for new in admitted:
            self._adapters[new.request_index] = self.adapter_numbers[new.adapter]
        changed = []
        for request_index, first, pages in new_pages:
            if min(pages) < SCRATCH_PAGE or max(pages) > self._limits.num_pages:
                raise IndexError(f"A page is outside 0 to {self._limits.num_pages}.")
            self._pages[request_index, first : first + len(pages)] = pages
            changed.append(np.arange(first, first + len(pages)) + request_index * self._pages.shape[1])
        if changed and self._device.type != "cpu":
            index = np.concatenate(changed)
            self._page_table.put_(upload(index, self._device), upload(self._pages.take(index), self._device))

    def build(self, plan: StepPlan, features: Mapping[str, torch.Tensor]) -> Batch:
        packed = self.pack(plan)
        images = [(row, features[key].narrow(0, first, length)) for key, first, row, length in plan.placements]
        return self.unpack(packed, upload(packed.values, self._device), images)

    def uses_adapters(self, plan: StepPlan) -> bool:
        return len(self.adapter_numbers) > 1 and bool(self._adapters[plan.chunks[:, 0]].any())

    def row_adapters(self, readouts: list[Readout]) -> torch.Tensor | None:
        """The adapter of each row of the readouts, as a layer takes them."""
        numbers = self._adapters[[each.request_index for each in readouts]].repeat([each.length for each in readouts])
        return upload(numbers[:, None], self._device) if numbers.any() else None

    def pack(self, plan: StepPlan, padding: Padding | None = None) -> PackedBatch:
        # On a GPU a bad index surfaces later, as an error in some unrelated kernel.
        if plan.token_ids.min() < 0 or plan.token_ids.max() >= self.vocab_size:
            raise IndexError(f"A token id is outside 0 to {self.vocab_size - 1}.")
        token_ids, positions, chunks = plan.token_ids, plan.positions.ravel(), plan.chunks
        if padding:
            spare = np.zeros(padding.tokens - len(token_ids), np.int32)
            token_ids, positions = np.concatenate([token_ids, spare]), np.concatenate([positions, spare.repeat(3)])
            chunks = np.concatenate([chunks, self._padding_chunks(padding.sequences - len(chunks), len(spare))])
        requests, starts, lengths, samples = chunks.T
        kv_lengths = starts + lengths
        query_starts, kv_starts = _running_sum(lengths), _running_sum(kv_lengths)
        if len(token_ids) == np.count_nonzero(lengths) == len(lengths):
            token_requests, index = requests, starts
        else:
            token_requests = requests.repeat(lengths)
            index = np.arange(len(token_ids)) + (starts - query_starts[:-1]).repeat(lengths)  # within its sequence
        page, offset = np.divmod(index, self._limits.page_size)
        slots = self._pages[token_requests, page] * self._limits.page_size + offset

        if padding:
            decodes, prefills, longest = padding.sequences, padding.prefills, self._limits.longest_row
            max_query_length = padding.tokens if prefills else 1
        else:
            prefills, longest = int(np.count_nonzero(lengths > 1)), int(kv_lengths.max())
            decodes, max_query_length = len(lengths) - prefills, int(lengths.max())
        sampled_rows = _NOTHING
        if prefills:  # a decode-only step keeps every row; a prefill that samples nothing still keeps one
            last_rows = query_starts[1:][samples > 0] - 1
            sampled_rows = np.zeros(padding.sequences if padding else max(1, len(last_rows)), np.int32)
            sampled_rows[: len(last_rows)] = last_rows
        adapted = padding.adapters if padding else self.uses_adapters(plan)
        adapters = self._adapters[token_requests] if adapted else _NOTHING
        states = self._states(plan, len(chunks)) if self._limits.num_states else _NOTHING

        lengths_and_starts = (query_starts, kv_starts, kv_lengths)
        fields = [token_ids, positions, slots, requests, *lengths_and_starts, sampled_rows, states, adapters]
        sizes = [len(field) for field in fields]
        return PackedBatch(np.concatenate(fields, dtype=np.int32), sizes, max_query_length, longest, decodes, prefills)

    def unpack(self, packed: PackedBatch, buffer: torch.Tensor, images: list[tuple[int, torch.Tensor]]) -> Batch:
        """`buffer` holds the packed values on the device. A graph must capture this call too."""
        fields, page_size = buffer.split_with_sizes(packed.sizes), self._limits.page_size
        token_ids, positions, slots, requests, query_starts, kv_starts, kv_lengths, sampled, states, adapters = fields
        table = self._page_table[:, : pages_for(packed.max_kv_length, page_size)].index_select(0, requests)
        bounds = (packed.max_query_length, packed.max_kv_length, page_size, packed.num_decodes, packed.num_prefills)
        return Batch(
            token_ids,
            positions.view(-1, 3),
            slots,
            PagedLayout(query_starts, kv_starts, kv_lengths, table, *bounds),
            StateLayout(query_starts, *states.chunk(2)) if self._limits.num_states else None,
            images,
            adapters[:, None] if packed.sizes[-1] else None,
            sampled if packed.num_prefills else None,
        )

    def _states(self, plan: StepPlan, chunks: int) -> IntArray:
        """Returns all sources and then all targets. Padding neither reads nor keeps a state."""
        if plan.states.max(initial=0) >= self._limits.num_states:
            raise IndexError(f"A state is outside 0 to {self._limits.num_states - 1}.")
        states = np.array([[FRESH], [DISCARDED]], np.int32).repeat(chunks, axis=1)
        states[:, : len(plan.states)] = plan.states.T
        return states.ravel()

    def _padding_chunks(self, count: int, tokens: int) -> IntArray:
        """Make `count` dummy sequences that hold `tokens` tokens: one each if possible, or else all in the first."""
        chunks = np.zeros((count, 4), np.int32)
        chunks[:, 0] = self._scratch_index
        if count == tokens:
            chunks[:, 2] = 1
        else:
            chunks[0, 2] = tokens
        return chunks


def _running_sum(lengths: IntArray) -> IntArray:
    sums = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=sums[1:])
    return sums
