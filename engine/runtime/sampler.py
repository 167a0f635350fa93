"""Applying each request's sampling rules to its row of logits. Runs on rank 0."""

import math
from collections import Counter

import numpy as np
import torch

from engine.runtime.constraints import Constraints, Masks
from engine.runtime.draw import draw
from engine.runtime.transfer import download, upload
from engine.types import Admission, Sampled, StepResult

_GREEDY_BELOW = 1e-5  # a temperature this low only risks overflow


class _History:
    """What a sequence's penalties and noise depend on."""

    def __init__(self, admission: Admission) -> None:
        self.rules = admission.sampling
        self.generated = len(admission.output_ids)
        self.counts = Counter(admission.output_ids)
        self.prompt_ids = np.unique(admission.prompt_ids) if self.rules.repetition_penalty != 1 else np.empty(0, int)

    def record(self, token_id: int) -> None:
        self.generated += 1
        self.counts[token_id] += 1


class Sampler:
    def __init__(self, constraints: Constraints) -> None:
        self._histories: dict[str, _History] = {}
        self._constraints = constraints

    def __len__(self) -> int:
        return len(self._histories)

    def update(self, released: list[str], admitted: list[Admission]) -> None:
        for request_id in released:
            del self._histories[request_id]
        self._histories |= {admission.request_id: _History(admission) for admission in admitted}
        self._constraints.update(released, admitted)

    def sample(self, raw: torch.Tensor, request_ids: list[str]) -> StepResult:
        """Draw the next token of each request from its row of `raw` [rows, vocab]."""
        histories = [self._histories[request_id] for request_id in request_ids]
        masks = self._constraints.masks(request_ids) if self._constraints else None
        tokens, highest = _choose(raw, histories, masks)
        wanted = [history.rules.top_logprobs for history in histories]
        columns = [tokens[:, None], highest[:, None], *_logprobs(raw, tokens, wanted)]
        # The step's one wait for the device. float32 holds any token id exactly.
        table = download(torch.cat([column.float() for column in columns], dim=1))

        result = {}
        for request_id, history, count, row in zip(request_ids, histories, wanted, table, strict=True):
            token_id, best, *rest = row
            problem = masks.problems.get(request_id, "") if masks else ""
            if problem or not math.isfinite(best):
                result[request_id] = Sampled(None, problem=problem)
                continue
            history.record(int(token_id))
            self._constraints.record(request_id, int(token_id))
            if count is None:
                result[request_id] = Sampled(int(token_id))
            else:
                top = tuple(zip(map(int, rest[1::2]), rest[2::2], strict=True))
                result[request_id] = Sampled(int(token_id), rest[0], top[:count])
        return result


def _choose(raw: torch.Tensor, histories: list[_History], masks: Masks | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, and its highest logit, which is not finite if the model overflowed."""
    logits = raw.to(torch.float32, copy=True)
    _apply_bias_and_penalties(logits, histories)
    if masks and masks.rows:  # before top-k and top-p, which then choose among the allowed tokens
        masks.apply(logits)
    highest, tokens = logits.max(dim=1)
    random = [i for i, h in enumerate(histories) if h.rules.temperature >= _GREEDY_BELOW and h.rules.top_k != 1]
    if random:
        rows = upload(random, raw.device)
        logits = logits.index_select(0, rows)
        drawn = draw(logits, [histories[i].rules for i in random], [histories[i].generated for i in random])
        # A row of NaN draws nonsense. It is refused later, but must not index out of range first.
        tokens.index_copy_(0, rows, drawn.clamp_(max=raw.shape[1] - 1))
    return tokens, highest


def _apply_bias_and_penalties(logits: torch.Tensor, histories: list[_History]) -> None:
    """In this order, as transformers does. Each rule is one indexed update for the whole batch."""
    flat, vocab = logits.view(-1), logits.shape[1]
    biases, repeats, penalties = [], [], []  # of (indices into `flat`, values)
    for row, history in enumerate(histories):
        rules, offset = history.rules, row * vocab
        if rules.logit_bias:
            biases.append((np.array(list(rules.logit_bias)) + offset, np.array(list(rules.logit_bias.values()))))
        if rules.repetition_penalty != 1:  # counts the prompt, as transformers does
            seen = np.concatenate([history.prompt_ids, np.fromiter(history.counts, int)])
            repeats.append((seen + offset, np.full(len(seen), rules.repetition_penalty)))
        if rules.presence_penalty or rules.frequency_penalty:  # count only the answer, as OpenAI does
            amounts = rules.presence_penalty + rules.frequency_penalty * np.fromiter(history.counts.values(), int)
            penalties.append((np.fromiter(history.counts, int) + offset, amounts))

    def on_device(updates: list[tuple[np.ndarray, np.ndarray]]) -> tuple[torch.Tensor, torch.Tensor]:
        indices, values = map(np.concatenate, zip(*updates, strict=True))
        return upload(indices, flat.device), upload(values.astype(np.float32), flat.device)

    if biases:
        flat.index_add_(0, *on_device(biases))
    if repeats:
        indices, factors = on_device(repeats)
        before = flat[indices]  # an index that is listed twice gets the same value twice
        flat[indices] = torch.where(before < 0, before * factors, before / factors)
    if penalties:
        flat.index_add_(0, *on_device(penalties), alpha=-1)


def _logprobs(raw: torch.Tensor, tokens: torch.Tensor, wanted: list[int | None]) -> list[torch.Tensor]:
    """Columns: the chosen token's log-probability, then an id and a log-probability for each of the likeliest."""
    counts = [count for count in wanted if count is not None]
    if not counts:
        return []
    logprobs = raw.log_softmax(dim=1, dtype=torch.float32)
    top = logprobs.topk(max(counts))
    return [logprobs.gather(1, tokens[:, None]), torch.stack([top.indices.float(), top.values], dim=2).flatten(1)]
