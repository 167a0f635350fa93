"""Applies each request's sampling parameters to its logits. It runs on rank 0.

It waits for the device only for a grammar's mask, and at the step where a thought reaches its budget.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.contract import NOT_FINITE, SAMPLING_ROW, SamplingRows
from engine.kernels.transfer import Download, upload
from engine.runtime.bans import Bans, apply_bans, bans_of
from engine.runtime.constraints import Constraints
from engine.runtime.penalties import PenalizedRow, Penalties, has_penalty
from engine.runtime.thinking import ThinkingBudgets
from engine.types import LENGTH, REQUEST_INDEX, START, IntArray, Limits, NewRequest, Sampling, StepResult

_GREEDY_BELOW = 1e-5  # a lower temperature is as good as greedy, and could overflow
_NO_TOKEN_LEFT = "No token is left to choose under allowed_token_ids, bad_words, min_tokens and any format together."


class _RequestState(NamedTuple):
    request_id: str
    params: Sampling
    prompt_length: int
    penalized: bool  # whether its tokens are kept on the device, because its next token's logits depend on them
    plain: bool  # whether its params leave the logits as they are
    bans: Bans | None


class Sampled:
    """A step's sampled tokens. They stay on the device for the next step while a copy goes to the host."""

    def __init__(
        self,
        request_indices: list[int],
        states: list[_RequestState],
        tokens: Tensor,
        logprobs: list[Tensor],
        drafted: dict[int, int],
        problems: dict[str, str],
        dead_ends: Tensor | None = None,
    ) -> None:
        """`dead_ends` says for each row whether all of its tokens were banned."""
        self._dead_ends = None if dead_ends is None else Download(dead_ends)
        self.request_indices, self.tokens = request_indices, tokens
        self._states, self._drafted, self._problems = states, drafted, problems
        self._tokens = Download(tokens)
        self._logprobs = Download(torch.cat(logprobs, dim=1)) if logprobs else None

    def next_inputs(self) -> list[int]:
        """Returns each row's token, or NOT_FINITE if that token ends the answer. Waits for the device."""
        pairs = zip(self._states, self._tokens.read(), strict=True)
        return [NOT_FINITE if token_id in state.params.stop_token_ids else token_id for state, token_id in pairs]

    def result(self) -> StepResult:
        """Waits for the device. Any thread may call it."""
        result, drafted, previous = StepResult({}, {}, dict(self._problems)), self._drafted, None
        logprobs = self._logprobs.read() if self._logprobs else []
        for row, (state, token_id) in enumerate(zip(self._states, self._tokens.read(), strict=True)):
            if drafted and row in drafted and drafted[row] != previous:
                previous = None
                continue
            name = state.request_id
            previous = None if token_id == NOT_FINITE or name in self._problems else token_id
            result.token_ids.setdefault(name, []).append(previous)
            if token_id == NOT_FINITE and state.bans and self._dead_ends and self._dead_ends.read()[row]:
                result.problems.setdefault(name, _NO_TOKEN_LEFT)
            if logprobs and previous is not None and (count := state.params.top_logprobs) is not None:
                values = logprobs[row]
                top = tuple(zip(map(int, values[1::2]), values[2::2], strict=True))
                result.logprobs.setdefault(name, []).append((values[0], top[:count]))
        return result


class Sampler:
    def __init__(self, constraints: Constraints, limits: Limits, device: torch.device) -> None:
        self._constraints, self._penalties = constraints, Penalties(limits, device)
        self._budgets = ThinkingBudgets(self._penalties, constraints)
        self._index_of: dict[str, int] = {}
        self._states: dict[int, _RequestState] = {}
        # By request index. `position` holds minus the prompt's length, so adding a sequence's length gives the position
        # in the answer.
        self._params = np.zeros(limits.max_batch_size, SAMPLING_ROW)

    def __len__(self) -> int:
        return len(self._states)

    def update(self, released: list[str], admitted: list[NewRequest]) -> None:
        for request_id in released:  # a step that was interrupted may not have added it
            self._states.pop(self._index_of.pop(request_id, -1), None)
        for new in admitted:
            params, request_index, prompt_length = new.sampling, new.request_index, len(new.prompt_ids)
            penalized = has_penalty(params) or params.no_repeat_ngram_size > 0
            penalized |= bool(params.bad_words) or params.thinking_budget is not None
            bans = bans_of(params)
            plain = not (penalized or bans or params.logit_bias or params.grammar is not None)
            self._index_of[new.request_id] = request_index
            self._states[request_index] = _RequestState(new.request_id, params, prompt_length, penalized, plain, bans)
            self._budgets.admit(request_index)
            temperature = params.temperature if params.temperature >= _GREEDY_BELOW and params.top_k != 1 else 0
            seed = (params.seed + 2**63) % 2**64 - 2**63
            self._params[request_index] = temperature, params.top_p, params.top_k, seed, -prompt_length, params.min_p
            if penalized:
                self._penalties.write(request_index, 0, np.concatenate([new.prompt_ids, new.output_ids]))
        self._constraints.update(released, admitted)

    def sample(
        self,
        kernel: Callable[[Tensor, SamplingRows], Tensor],
        raw: Tensor,
        chunks: IntArray,
        drafts: Mapping[str, list[int]],
    ) -> Sampled:
        """Sample a token for each row of `raw` [rows, vocab], the logits after the same row of `chunks`.

        A request has one more row for each draft token. Such a row is sampled exactly as a later step would sample it,
        and is kept only if the rows before it sampled the draft. So speculation never changes an answer.
        """
        request_indices, lengths = chunks[:, REQUEST_INDEX].tolist(), chunks[:, START] + chunks[:, LENGTH]
        states = [self._states[request_index] for request_index in request_indices]
        drafted: dict[int, int] = {}  # by row: the token that the previous row must sample for this one to count
        for request_id, draft in drafts.items():
            first = request_indices.index(self._index_of[request_id])
            drafted |= enumerate(draft, first + 1)
            if states[first].penalized:
                self._penalties.write(request_indices[first], lengths[first], draft)

        logits, penalized, masks, dead_ends = raw, [], None, None
        if not all(each.plain for each in states):  # processors run in the same order as in transformers
            logits = raw.to(torch.float32, copy=True)
            _add_biases(logits, states)
            columns = enumerate(zip(request_indices, states, lengths.tolist(), strict=True))
            rows = [(PenalizedRow(i, r, s.prompt_length, n, s.params), s) for i, (r, s, n) in columns if not s.plain]
            if penalized := [row for row, state in rows if state.penalized]:
                self._penalties.apply(logits, penalized)
            if banning := [(row, state.bans) for row, state in rows if state.bans]:
                apply_bans(logits, banning, self._penalties)
            if self._constraints:
                masks = self._constraints.masks([each.request_id for each in states])
                masks.apply(logits)  # before top-k and top-p, which then choose among the allowed tokens
            self._budgets.apply(logits, penalized, drafted, masks)
            if banning:
                dead_ends = logits.amax(dim=1) == -torch.inf

        params = self._params[chunks[:, REQUEST_INDEX]]
        params["position"] += lengths
        tokens = kernel(logits, params)
        del logits
        if penalized:
            self._penalties.record(tokens, penalized)
        logprobs, problems = _logprobs(raw, tokens, states), masks.problems if masks else {}
        sampled = Sampled(request_indices, states, tokens, logprobs, drafted, problems, dead_ends)
        if masks:
            self._constraints.expect(masks, sampled.next_inputs, at_hand=raw.device.type == "cpu")
        return sampled

    def guess(self, kernel: Callable[[Tensor, SamplingRows], Tensor], logits: Tensor, chunks: IntArray) -> Tensor:
        """Sample draft tokens, with the noise that the real tokens will get, so that the two agree more often."""
        params = self._params[chunks[:, REQUEST_INDEX]]
        params["position"] += chunks[:, START] + chunks[:, LENGTH]
        return kernel(logits, params)


def _add_biases(logits: Tensor, states: list[_RequestState]) -> None:
    vocab = logits.shape[1]
    if biases := {row * vocab + i: bias for row, s in enumerate(states) for i, bias in s.params.logit_bias.items()}:
        values = np.fromiter(biases.values(), np.float32)
        logits.view(-1).index_add_(0, upload(list(biases), logits.device), upload(values, logits.device))


def _logprobs(raw: Tensor, tokens: Tensor, states: list[_RequestState]) -> list[Tensor]:
    """Returns these columns: the sampled token's logprob, then an id and a logprob for each top token.

    The ids are stored as float32, which holds any token id exactly.
    """
    counts = [count for each in states if (count := each.params.top_logprobs) is not None]
    if not counts:
        return []
    logprobs = raw.float().log_softmax(dim=1)
    top, chosen = logprobs.topk(max(counts)), logprobs.gather(1, tokens.clamp(min=0)[:, None])
    return [chosen, torch.stack([top.indices.float(), top.values], dim=2).flatten(1)]
