"""Speculative decoding with the checkpoint's MTP head. It runs on every rank, after each step's tokens are sampled."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.kernels.contract import Kernels
from engine.kernels.transfer import Download, upload
from engine.layers.step import LayerCache
from engine.model.mtp import MtpHead
from engine.model.text import Batch
from engine.runtime.batch import BatchBuilder
from engine.runtime.graphs import Graphs
from engine.runtime.sampler import Sampler
from engine.types import LENGTH, REQUEST_INDEX, SAMPLES, START, IntArray, Limits, Placement, StepPlan


class MtpDrafter:
    """The head follows the decoder over every token, even when no draft is wanted, since it attends to them later.

    Its keys and values share the decoder's pages. A token's entry depends on the next token too, so the last entry of
    a prefix cache hit may come from another continuation. That can cost a draft, but never changes an answer.
    """

    def __init__(
        self,
        head: MtpHead,
        kernels: Kernels,
        cache: LayerCache,
        builder: BatchBuilder,
        sampler: Sampler,
        limits: Limits,
        hidden: Tensor,
    ) -> None:
        """`hidden` has a row for each token of the largest step. It is the head's input, also under graphs."""
        self._head, self._kernels, self._cache, self._sampler = head, kernels, cache, sampler
        self._group, self._hidden = head.decoder.group, hidden
        self.graphs = Graphs(self._forward, [cache], builder, limits)

    def remember(self, hidden: Tensor) -> None:
        """Keep these hidden states for the head's next pass."""
        self._hidden[: len(hidden)].copy_(hidden)

    def follow(self, plan: StepPlan, sampled: Tensor | None, features: Mapping[str, Tensor]) -> Download | None:
        """Run the head over a step's tokens. Returns the drafts, [requests, length], if the plan asks for some."""
        samples = plan.chunks[:, SAMPLES] > 0
        chunks, rows = plan.chunks[samples], plan.chunks[:, LENGTH].cumsum()[samples] - 1
        tokens = self._on_every_rank(sampled, len(rows))
        on_host = Download(tokens) if plan.to_draft and plan.drafts else None

        def feed(token_ids: Tensor) -> None:
            token_ids.index_copy_(0, upload(rows, tokens.device), tokens)

        following = np.append(plan.token_ids[1:], np.int32(plan.following_token))
        shifted = replace(plan, token_ids=following, placements=_shifted(plan, features))
        hidden = self.graphs.run(shifted, features, feed)
        if not plan.to_draft:
            return None
        # The host waits for the tokens while the device is busy with the pass above.
        last = _last_accepted(plan, chunks, plan.token_ids[rows], on_host.read() if on_host else [])
        hidden = hidden.index_select(0, upload(last, hidden.device))
        return Download(self._draft(hidden, chunks[last], plan.positions[rows[last]], plan.draft_length))

    def _draft(self, hidden: Tensor, chunks: IntArray, positions: IntArray, length: int) -> Tensor:
        """After the first draft token, the head reads its own output in place of the decoder's."""
        chunks[:, START] += chunks[:, LENGTH]
        chunks[:, LENGTH] = 1
        drafts: list[Tensor] = []
        for done in range(length):
            if drafts:
                self.remember(hidden)
                plan = StepPlan(chunks=chunks, token_ids=np.zeros(len(chunks), np.int32), positions=positions + done)
                hidden = self.graphs.run(plan, {}, partial(_fill, drafts[-1]))
                chunks[:, START] += 1
            logits = self._head.decoder.logits(hidden)
            guesses = None if logits is None else self._sampler.guess(self._kernels.sample, logits, chunks)
            drafts.append(self._on_every_rank(guesses, len(chunks)))
        return torch.stack(drafts, dim=1)

    def _forward(self, batch: Batch) -> Tensor:
        return self._head(batch, self._hidden[: len(batch.token_ids)], self._cache, self._kernels)

    def _on_every_rank(self, tokens: Tensor | None, count: int) -> Tensor:
        """Only rank 0 has the tokens. A row that overflowed becomes token 0."""
        shared = self._hidden.new_empty(count, dtype=torch.int32) if tokens is None else tokens.clamp(min=0).int()
        if count:
            self._group.broadcast(shared)
        return shared


def _fill(tokens: Tensor, token_ids: Tensor) -> None:
    token_ids[: len(tokens)].copy_(tokens)


def _shifted(plan: StepPlan, features: Mapping[str, Tensor]) -> list[Placement]:
    """Place each image feature one row earlier, where the head reads it.

    If a step ends just before an image, which may not be encoded yet, its last row reads the pad token instead.
    """
    requests, shifted = plan.chunks[:, REQUEST_INDEX].repeat(plan.chunks[:, LENGTH]), []
    for key, first, row, length in plan.placements:
        skipped = int(row == 0 or requests[row - 1] != requests[row])  # the row before is not of this sequence
        if count := min(length + 1, len(features[key]) - first) - skipped:
            shifted.append(Placement(key, first + skipped, row - 1 + skipped, count))
    return shifted


def _last_accepted(plan: StepPlan, chunks: IntArray, inputs: IntArray, sampled: list[int]) -> list[int]:
    """For each request that wants a draft, the last of its sampled rows that no rejected draft token led to."""
    requests, last = chunks[:, REQUEST_INDEX].tolist(), []
    for request_index in plan.to_draft.values():
        row = requests.index(request_index)
        while requests[row + 1 : row + 2] == [request_index] and sampled[row] == inputs[row + 1]:
            row += 1
        last.append(row)
    return last
