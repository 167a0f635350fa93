"""Takes away the tokens that `allowed_token_ids`, `min_tokens` and `bad_words` rule out, without waiting."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.transfer import upload
from engine.runtime.penalties import PenalizedRow, Penalties
from engine.types import IntArray, Sampling

_ANY = -1  # pads a bad word at its start


class Bans(NamedTuple):
    """A request's lists, as arrays."""

    allowed: NDArray[np.int64]  # empty if every token is
    ending: NDArray[np.int64]  # the tokens that are banned until the answer has `min_tokens`
    words: IntArray  # [words, longest]
    word_lengths: IntArray


def bans_of(params: Sampling) -> Bans | None:
    if not (params.allowed_token_ids or params.min_tokens or params.bad_words):
        return None
    lengths = np.array(list(map(len, params.bad_words)), np.int32)
    words = np.full((len(lengths), lengths.max(initial=1)), _ANY, np.int32)
    for padded, word in zip(words, params.bad_words, strict=True):
        padded[-len(word) :] = word
    ending = np.fromiter(params.stop_token_ids | params.eos_token_ids, np.int64)
    return Bans(np.array(params.allowed_token_ids, np.int64), ending, words, lengths)


def apply_bans(logits: Tensor, rows: list[tuple[PenalizedRow, Bans]], history: Penalties) -> None:
    """Sets the logit of each banned token to minus infinity, in place."""
    device, vocab = logits.device, logits.shape[1]
    if allowed := {row.row: row.row * vocab + bans.allowed for row, bans in rows if len(bans.allowed)}:
        where = upload(np.concatenate(list(allowed.values())), device)
        kept = logits.take(where)
        logits.index_fill_(0, upload(list(allowed), device), -torch.inf).put_(where, kept)
    if early := [row.row * vocab + bans.ending for row, bans in rows if row.answered < row.params.min_tokens]:
        logits.view(-1).index_fill_(0, upload(np.concatenate(early), device), -torch.inf)
    if with_words := [(row, bans) for row, bans in rows if len(bans.words)]:
        _ban_words(logits, with_words, history)


def _ban_words(logits: Tensor, rows: list[tuple[PenalizedRow, Bans]], history: Penalties) -> None:
    """Bans a word's last token wherever the answer ends with its other tokens. The prompt does not count."""
    longest = max(bans.words.shape[1] for _, bans in rows)
    fitting = [bans.words[bans.word_lengths <= row.answered + 1] for row, bans in rows]
    owners = np.arange(len(rows)).repeat(list(map(len, fitting)))
    padded, done = np.full((len(owners), longest), _ANY, np.int32), 0
    for each in fitting:
        padded[done : done + len(each), -each.shape[1] :] = each
        done += len(each)
    starts = np.array([row.row for row, _ in rows])[owners] * logits.shape[1]
    words, (owner, where) = upload(padded, logits.device), upload([owners, starts + padded[:, -1]], logits.device)
    endings = history.last_tokens([row for row, _ in rows], longest - 1).index_select(0, owner)
    begun = ((words[:, :-1] == endings) | (words[:, :-1] == _ANY)).all(dim=1)
    logits.view(-1).index_add_(0, where, logits.new_zeros(len(begun)).masked_fill_(begun, -torch.inf))
