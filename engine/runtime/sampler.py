"""Applying each request's sampling rules to its row of logits. Runs on rank 0."""

import copy
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from engine.runtime.constraints import Constraints, Masks
from engine.runtime.draw import draw
from engine.runtime.transfer import download, upload
from engine.types import Admission, StepResult

ENDED = -1  # in place of a token that nothing follows

_GREEDY_BELOW = 1e-5  # a temperature this low only risks overflow


class _History:
    """What a sequence's penalties and noise depend on."""

    def __init__(self, admission: Admission) -> None:
        rules = self.rules = admission.sampling
        self.random = rules.temperature >= _GREEDY_BELOW and rules.top_k != 1
        self.penalized = bool(rules.repetition_penalty != 1 or rules.presence_penalty or rules.frequency_penalty)
        self.adjusted = self.penalized or bool(rules.logit_bias)
        self.generated = len(admission.output_ids)
        self.counts = Counter(admission.output_ids if self.penalized else ())
        self.prompt_ids = np.unique(admission.prompt_ids) if rules.repetition_penalty != 1 else np.empty(0, int)
        self.last = ENDED

    def record(self, token_id: int) -> None:
        self.generated += 1
        self.last = ENDED if token_id in self.rules.stop_token_ids else token_id
        if self.penalized:
            self.counts[token_id] += 1

    def after(self, token_id: int) -> "_History":
        """What this would be if a drafted token were drawn."""
        supposed = copy.copy(self)
        supposed.counts = self.counts.copy()
        supposed.record(token_id)
        return supposed


class Sampler:
    def __init__(self, constraints: Constraints) -> None:
        self._histories: dict[str, _History] = {}
        self._constraints = constraints

    def __len__(self) -> int:
        return len(self._histories)

    def update(self, released: list[str], admitted: list[Admission]) -> None:
        for request_id in released:
            self._histories.pop(request_id, None)  # a step that was interrupted may not have added it
        self._histories |= {admission.request_id: _History(admission) for admission in admitted}
        self._constraints.update(released, admitted)

    def last_tokens(self, request_ids: list[str]) -> list[int]:
        return [self._histories[request_id].last for request_id in request_ids]

    def sample(
        self, raw: torch.Tensor, request_ids: list[str], drafts: Mapping[str, list[int]] | None = None
    ) -> StepResult:
        """Draw a token from each row of `raw` [rows, vocab]. A request has one more row for each drafted token.

        Such a row is drawn just as a later step would draw it, and counts if the rows before it drew the draft.
        So drafts change no answer.
        """
        histories = [self._histories[request_id] for request_id in request_ids]
        supposed, needs = histories[:], {}  # `needs`: by row, what the row before must draw
        for request_id, draft in (drafts or {}).items():
            for row, token_id in enumerate(draft, request_ids.index(request_id) + 1):
                supposed[row], needs[row] = supposed[row - 1].after(token_id), token_id
        masks = self._constraints.masks(request_ids) if self._constraints else None
        tokens, highest = _choose(raw, supposed, masks)
        wanted = [history.rules.top_logprobs for history in histories]
        columns = [torch.stack([tokens.float(), highest], dim=1), *_logprobs(raw, tokens, wanted)]
        # The step's one wait for the device. float32 holds any token id exactly.
        table = download(torch.cat(columns, dim=1) if columns[1:] else columns[0])

        result = StepResult({}, {}, masks.problems if masks else {})
        drawn = None
        for row, (request_id, history, values) in enumerate(zip(request_ids, histories, table, strict=True)):
            if needs and row in needs and needs[row] != drawn:
                drawn = None
                continue
            drawn = int(values[0]) if math.isfinite(values[1]) and request_id not in result.problems else None
            result.token_ids.setdefault(request_id, []).append(drawn)
            if drawn is None:
                history.last = ENDED
                continue
            history.record(drawn)
            if masks:
                self._constraints.record(request_id, drawn)
            if (count := wanted[row]) is not None:
                top = tuple(zip(map(int, values[3::2]), values[4::2], strict=True))
                result.logprobs.setdefault(request_id, []).append((values[2], top[:count]))
        return result


def _choose(raw: torch.Tensor, histories: list[_History], masks: Masks | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, and its highest logit, which is not finite if the model overflowed."""
    adjusted = any(history.adjusted for history in histories)
    logits = raw.to(torch.float32, copy=adjusted or bool(masks and masks.rows))
    if adjusted:
        _apply_bias_and_penalties(logits, histories)
    if masks and masks.rows:  # before top-k and top-p, which then choose among the allowed tokens
        masks.apply(logits)
    highest, tokens = _row_maxima(logits)
    random = [i for i, history in enumerate(histories) if history.random]
    if random:
        rows = upload(random, raw.device)
        logits = logits.index_select(0, rows)
        drawn = draw(logits, [histories[i].rules for i in random], [histories[i].generated for i in random])
        # A row of NaN draws nonsense. It is refused later, but must not index out of range first.
        tokens.index_copy_(0, rows, drawn.clamp_(max=raw.shape[1] - 1))
    return tokens, highest


def _row_maxima(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and indices. Either way, a NaN counts as the highest."""
    if logits.device.type != "cpu":
        return logits.max(dim=1)
    rows = logits.numpy()
    indices = rows.argmax(axis=1)  # NumPy uses vector instructions for this, and torch does not
    return torch.from_numpy(rows[np.arange(len(rows)), indices]), torch.from_numpy(indices)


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
