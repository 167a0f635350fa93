"""Closes a thought that has used up its budget, by forcing the tokens of the closing tag."""

from collections.abc import Collection

import torch
from torch import Tensor

from engine.kernels.transfer import upload
from engine.runtime.constraints import Constraints, Masks
from engine.runtime.penalties import PenalizedRow, Penalties
from engine.tags import THINKING_ENDS


class ThinkingBudgets:
    """The forced token depends only on the answer so far, so drafts, preemption and failover do not change it.

    The output parser and the grammar find the tag in the text, however it was split into tokens, and so does this. It
    therefore waits for the device in the steps that write the tag, or once to find that the model has written it.
    """

    def __init__(self, history: Penalties, constraints: Constraints) -> None:
        self._history, self._constraints = history, constraints
        self._closed: set[int] = set()  # the request indices whose thoughts are known to be over

    def admit(self, request_index: int) -> None:
        self._closed.discard(request_index)

    def apply(self, logits: Tensor, rows: list[PenalizedRow], drafted: Collection[int], masks: Masks | None) -> None:
        """Leaves one token in each row that must write the tag. The rows in `drafted` may yet be rejected."""
        forced: dict[int, int] = {}
        for row in rows:
            budget, tag = row.params.thinking_budget, row.params.thinking_end_ids
            if budget is None or row.answered < budget or row.request_index in self._closed:
                continue
            answer = self._history.read_answer(row)
            closed = THINKING_ENDS.encode() in self._constraints.decode(answer)
            written = max(n for n in range(len(tag)) if not n or tuple(answer[-n:]) == tag[:n])
            # A grammar allows the tag only between characters, so the model first finishes one that it has begun.
            if not closed and (not masks or masks.allows(row.row, tag[written])):
                forced[row.row], closed = tag[written], written + 1 == len(tag)
            if closed and row.row not in drafted:
                self._closed.add(row.request_index)
        if forced:
            index, tokens = upload([list(forced), list(forced.values())], logits.device)
            logits.index_fill_(0, index, -torch.inf)
            logits.view(-1).index_fill_(0, index * logits.shape[1] + tokens, 0)
