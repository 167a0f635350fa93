"""Deciding whether answers agree with transformers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from deployments.cli.verify.reference import Reference
from deployments.cli.verify.rounding import round_cache, round_inputs_to_fp8, round_products_to_int8
from engine.checkpoint.spec import ModelSpec
from engine.local import Completion, Engine, Messages, Options

FLOAT32_TOLERANCE = 2e-3
_RUINED = 0.5  # a mean gap this large fails an FP8 KV cache, even if transformers loses as much with one
ANSWER_TOKENS = 16
TOP_LOGPROBS = 5


@dataclass(frozen=True)
class ScoredAnswer:
    chat: Messages
    prompt_tokens: int
    token_ids: list[int]
    logprobs: list[dict[int, float]]  # at each step, of the chosen token and of the likeliest


@dataclass(frozen=True)
class Row:
    check: str
    result: Literal["pass", "FAIL", "not run"]
    note: str = ""
    gap: float | None = None
    allowed: float | None = None


def ask_engine(engine: Engine, chats: list[Messages], adapter_id: str | None = None) -> list[ScoredAnswer]:
    """Runs the chats in one batch, which shrinks by one sequence per step near its end."""
    greedy = Options(temperature=0, ignore_eos=True, logprobs=True, top_logprobs=TOP_LOGPROBS, adapter_id=adapter_id)
    options = [replace(greedy, max_tokens=ANSWER_TOKENS + i) for i in range(len(chats))]
    completions = engine.generate(list(map(engine.request, chats, options)))
    return list(map(_answer, chats, completions))


def _answer(chat: Messages, completion: Completion) -> ScoredAnswer:
    if completion.finish_reason == "error":
        raise RuntimeError("The model's output was not finite.")
    logprobs = [dict(output.top_logprobs) for output in completion.outputs]
    return ScoredAnswer(chat, completion.prompt_tokens, completion.token_ids, logprobs)


def judge(
    groups: dict[str, list[ScoredAnswer]],
    folder: Path,
    spec: ModelSpec,
    dtype: torch.dtype,
    device: str,
    cache_dtype: torch.dtype | None = None,
    fp8_activations: bool = False,
    **changes: Any,
) -> list[Row]:
    """Returns a row for each group. transformers is fed our tokens, so that a near-tie cannot make the two diverge.

    In float32 the largest gap is judged. Otherwise the mean gap may be twice what transformers loses by rounding alike.
    `changes` are what the settings change in the checkpoint, as `Reference` takes them.
    """

    quantize = bool(spec.quantization and spec.quantization.name == "int8")

    def run(dtype: torch.dtype, lossy: bool = False) -> dict[str, np.ndarray | Row]:
        given: dict[str, Any] = {"min_pixels": spec.vision.min_pixels, "max_pixels": spec.vision.max_pixels, **changes}
        reference = Reference(folder, dtype, device, streamed=True, rope=spec.text.rope_scaling, **given)
        if lossy and quantize:
            round_products_to_int8(reference.model)
        if lossy and fp8_activations and spec.quantization:
            round_inputs_to_fp8(reference.model, spec.quantization)
        if lossy and cache_dtype:
            round_cache(reference.model, cache_dtype)
        return {check: _expected(reference, check, answers) for check, answers in groups.items()}

    exact = run(torch.float32)
    rounded = run(dtype, lossy=True) if quantize or cache_dtype or dtype != torch.float32 else exact
    ours, theirs, rows = {}, {}, []
    for check, answers in groups.items():
        full, lossy = exact[check], rounded[check]
        if isinstance(full, Row) or isinstance(lossy, Row):
            rows += [row for row in (full, lossy) if isinstance(row, Row)][:1]
            continue
        ours[check] = np.abs(
            [value for answer in answers for step in answer.logprobs for value in step.values()] - full
        )
        theirs[check] = np.abs(lossy - full)
    for check, gaps in ours.items():
        if rounded is exact:
            gap, allowed = gaps.max(), FLOAT32_TOLERANCE
        else:  # one group has few values, so its own mean may be low by chance
            gap, allowed = gaps.mean(), 2 * max(theirs[check].mean(), np.concatenate(list(theirs.values())).mean())
            allowed = min(allowed, _RUINED) if cache_dtype else allowed
        rows.append(Row(check, "pass" if gap <= allowed else "FAIL", gap=float(gap), allowed=float(allowed)))
    return sorted(rows, key=lambda row: list(groups).index(row.check))


def _expected(reference: Reference, check: str, answers: list[ScoredAnswer]) -> np.ndarray | Row:
    values = []
    for answer in answers:
        length = reference.inputs(answer.chat)["input_ids"].shape[1]
        if length != answer.prompt_tokens:
            return Row(check, "FAIL", f"the prompt has {answer.prompt_tokens} tokens, and {length} in transformers")
        try:
            logprobs = reference.logprobs(answer.chat, answer.token_ids)
        except torch.OutOfMemoryError:
            return Row(check, "not run", "it was served, but transformers ran out of memory on it")
        values += [logprobs[step, list(ids)].numpy() for step, ids in enumerate(answer.logprobs)]
    return np.concatenate(values)


def table(rows: Iterable[Row]) -> str:
    lines = [("Check", "Result", "Gap", "Allowed", "Note")]
    for row in rows:
        gap, allowed = ("" if value is None else f"{value:.1e}" for value in (row.gap, row.allowed))
        lines.append((row.check, row.result, gap, allowed, row.note))
    widths = [max(len(line[i]) for line in lines) for i in range(4)] + [0]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
