"""Penalties and the ban on repeated n-grams, computed from a copy of each sequence's tokens on the device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.transfer import Download, upload, upload_into
from engine.types import Limits, Sampling

_AT_ONCE = 2**22  # tokens of history processed in one go, which bounds the temporary memory
_BAN = -1e4  # added to a banned logit. It is finite, so a grammar that allows only banned tokens still gets one.


class PenalizedRow(NamedTuple):
    row: int  # of the logits
    request_index: int
    prompt_length: int
    length: int  # of the prompt and the answer so far
    params: Sampling

    @property
    def answered(self) -> int:
        return self.length - self.prompt_length


def has_penalty(params: Sampling) -> bool:
    return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)


class Penalties:
    """Sampled tokens are appended on the device, so the host can queue the next step without reading them."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._device = device
        self._tokens = torch.empty((limits.max_batch_size, limits.longest_row + 1), dtype=torch.int32, device=device)

    def write(self, request_index: int, first: int, token_ids: Sequence[int] | np.ndarray) -> None:
        upload_into(self._tokens[request_index, first : first + len(token_ids)], np.asarray(token_ids, np.int32))

    def apply(self, logits: Tensor, rows: list[PenalizedRow]) -> None:
        """Apply the penalties to float32 logits, in place."""
        if penalized := [row for row in rows if has_penalty(row.params)]:
            for group in _groups(penalized, max(logits.shape[1], *(row.length for row in penalized))):
                self._apply(logits, group)
        for size in {row.params.no_repeat_ngram_size for row in rows} - {0}:
            if banning := [row for row in rows if row.params.no_repeat_ngram_size == size <= row.answered]:
                # Each token needs `size` comparisons of one byte each, and a token of history counts as four bytes.
                for group in _groups(banning, max(row.answered for row in banning) * max(1, size // 4)):
                    self._ban_repeats(logits, group, size)

    def record(self, tokens: Tensor, rows: list[PenalizedRow]) -> None:
        """Append the sampled `tokens`, one per row of logits. Those after a rejected draft are overwritten later."""
        width = self._tokens.shape[1]
        index, places = upload(
            [[row.row for row in rows], [row.request_index * width + row.length for row in rows]], self._device
        )
        self._tokens.put_(places, tokens.index_select(0, index).clamp_(min=0).int())

    def last_tokens(self, rows: list[PenalizedRow], count: int) -> Tensor:
        """[rows, count]: the end of each sequence. A shorter one is padded at its start with its first token."""
        requests, lengths = upload([(row.request_index, row.length) for row in rows], self._device).split(1, dim=1)
        places = lengths - count + torch.arange(count, device=self._device)
        return self._tokens.take(requests * self._tokens.shape[1] + places.clamp(min=0))

    def read_answer(self, row: PenalizedRow) -> list[int]:
        """Waits for the device."""
        return Download(self._tokens[row.request_index, row.prompt_length : row.length]).read()

    def _apply(self, logits: Tensor, rows: list[PenalizedRow]) -> None:
        device, vocab, longest = self._device, logits.shape[1], max(row.length for row in rows)
        index, requests, prompt_lengths, lengths = upload([row[:4] for row in rows], device).split(1, dim=1)
        factors = [(r.params.repetition_penalty, r.params.presence_penalty, r.params.frequency_penalty) for r in rows]
        repetition, presence, frequency = upload(np.array(factors, np.float32), device).split(1, dim=1)
        # Shorter sequences are padded with their last token. Duplicates are harmless, as each writes the same value.
        places = torch.arange(longest, device=device)
        seen = self._tokens.take(requests * self._tokens.shape[1] + places.minimum(lengths - 1)).long()
        where = index * vocab + seen  # [rows, longest]
        values = logits.take(where)
        # The repetition penalty counts the prompt too, as in transformers.
        values = torch.where(values < 0, values * repetition, values / repetition)
        if any(row.params.presence_penalty or row.params.frequency_penalty for row in rows):
            answered = ((places >= prompt_lengths) & (places < lengths)).float()  # OpenAI skips the prompt
            counts = logits.new_zeros(len(rows), vocab).scatter_add_(1, seen, answered).gather(1, seen)
            values -= presence * counts.sign() + frequency * counts
        logits.put_(where, values)

    def _ban_repeats(self, logits: Tensor, rows: list[PenalizedRow], size: int) -> None:
        """Bans each token that has followed the answer's last `size - 1` tokens before, within the answer."""
        longest = max(row.answered for row in rows)
        starts = longest - size + 1  # how many n-grams the longest answer has
        index, requests, prompt_lengths, lengths = upload([row[:4] for row in rows], self._device).split(1, dim=1)
        places = lengths - longest + torch.arange(longest, device=self._device)  # right-aligned rows
        seen = self._tokens.take(requests * self._tokens.shape[1] + places.clamp(min=0))  # [rows, longest]
        ngrams = seen.unfold(1, size, 1)  # [rows, starts, size]
        repeats = (ngrams[..., :-1] == seen[:, None, starts:]).all(dim=2) & (places[:, :starts] >= prompt_lengths)
        logits.view(-1).index_add_(0, (index * logits.shape[1] + ngrams[..., -1]).flatten(), repeats.flatten() * _BAN)


def _groups(rows: list[PenalizedRow], cost_of_one: int) -> Iterator[list[PenalizedRow]]:
    step = max(1, _AT_ONCE // cost_of_one)
    return (rows[first : first + step] for first in range(0, len(rows), step))
