"""Repetition, presence and frequency penalties, from each sequence's tokens as the device holds them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.transfer import upload, upload_into
from engine.types import Limits, Sampling

_AT_ONCE = 2**22  # tokens of history, which bounds the memory that this takes


class PenalizedRow(NamedTuple):
    row: int  # of the logits
    seat: int
    prompt_length: int
    length: int  # of the prompt and the answer so far
    rules: Sampling


class Penalties:
    """Sampled tokens are added where they are, so the host need not know them when it queues the next step."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._device = device
        self._tokens = torch.empty((limits.max_batch_size, limits.longest_row + 1), dtype=torch.int32, device=device)

    def write(self, seat: int, first: int, token_ids: Sequence[int] | np.ndarray) -> None:
        upload_into(self._tokens[seat, first : first + len(token_ids)], np.asarray(token_ids, np.int32))

    def apply(self, logits: Tensor, rows: list[PenalizedRow]) -> None:
        """To float32 logits, in place."""
        step = max(1, _AT_ONCE // max(logits.shape[1], *(row.length for row in rows)))
        for first in range(0, len(rows), step):
            self._apply(logits, rows[first : first + step])

    def record(self, tokens: Tensor, rows: list[PenalizedRow]) -> None:
        """`tokens` has one for each row of the logits. What follows a rejected draft is overwritten later."""
        width = self._tokens.shape[1]
        index, places = upload(
            [[row.row for row in rows], [row.seat * width + row.length for row in rows]], self._device
        )
        self._tokens.put_(places, tokens.index_select(0, index).clamp_(min=0).int())

    def _apply(self, logits: Tensor, rows: list[PenalizedRow]) -> None:
        device, vocab, longest = self._device, logits.shape[1], max(row.length for row in rows)
        index, seats, prompt_lengths, lengths = upload([row[:4] for row in rows], device).split(1, dim=1)
        factors = [(r.rules.repetition_penalty, r.rules.presence_penalty, r.rules.frequency_penalty) for r in rows]
        repetition, presence, frequency = upload(np.array(factors, np.float32), device).split(1, dim=1)
        # A shorter sequence repeats its last token. A token that is listed twice gets the same value twice.
        places = torch.arange(longest, device=device)
        seen = self._tokens.take(seats * self._tokens.shape[1] + places.minimum(lengths - 1)).long()  # [rows, longest]
        where = index * vocab + seen
        values = logits.take(where)
        values = torch.where(
            values < 0, values * repetition, values / repetition
        )  # the prompt counts, as in transformers
        if any(row.rules.presence_penalty or row.rules.frequency_penalty for row in rows):
            answered = ((places >= prompt_lengths) & (places < lengths)).float()  # only the answer, as at OpenAI
            counts = logits.new_zeros(len(rows), vocab).scatter_add_(1, seen, answered).gather(1, seen)
            values -= presence * counts.sign() + frequency * counts
        logits.put_(where, values)
