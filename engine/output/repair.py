"""Repairs an answer that ended in a loop: it goes back to where the loop began, and samples again, warmer.

To the scheduler, a retry is a new request that already has the start of its answer, like one that lost its replica.
Penalties, grammars, stop strings and budgets are rebuilt from those tokens, so the discarded ones leave no trace.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

from engine.errors import RequestError
from engine.types import Output, Request, Sampling

RETRIES_IN_A_STREAM = "cannot go with stream, since a retry takes back text that has been sent"

_WARMING = 0.3  # what each retry adds to the temperature
_HOTTEST = 1.0  # no retry but the first raises it past this
_TOP_P, _MIN_P = 0.95, 0.05  # a retry's filters are no narrower than these
_SEED_STEP = 0xD1B54A32D192ED03  # not the step between a request's choices, so that no retry has another's noise


class Repair:
    """One answer's attempts. Run `attempt` to its end and pass its outputs to `record`, until `attempt` is None."""

    def __init__(self, request: Request) -> None:
        self.attempt: Request | None = request
        self.outputs: list[Output] = []  # once there are no more attempts, they read like those of a single one
        self.discarded: list[int] = []  # how many tokens each retry took back
        self._request = request

    def record(self, outputs: list[Output]) -> None:
        request, last = self._request, outputs[-1]
        if not self.discarded:  # a retry finds the prompt in the cache, and does not read its log-probabilities
            self._cached_tokens, self._readout = outputs[0].cached_tokens, last.readout
        self.outputs += outputs
        if last.loop is None or len(self.discarded) == request.sampling.repetition_retries:
            self.attempt = None
            self.outputs[0] = self.outputs[0]._replace(cached_tokens=self._cached_tokens)
            self.outputs[-1] = self.outputs[-1]._replace(readout=self._readout, discarded=tuple(self.discarded))
            return
        start, _ = last.loop
        kept = max(0, start - len(request.output_ids))
        self.discarded.append(len(self.outputs) - kept)
        del self.outputs[kept:]
        self.attempt = replace(
            request,
            id=f"{request.id}-retry-{len(self.discarded)}",
            sampling=warmer(request.sampling, len(self.discarded)),
            output_ids=(*request.output_ids, *(o.token_id for o in self.outputs if o.token_id is not None)),
        )


def warmer(params: Sampling, retry: int) -> Sampling:
    """The parameters of a retry, counted from 1. Filters that leave a single token would defeat any temperature."""
    greedy = params.top_k == 1 or params.top_p <= 0.01 or params.min_p == 1
    first = (0.0 if greedy else params.temperature) + _WARMING
    return replace(
        params,
        temperature=max(first, min(first + _WARMING * (retry - 1), _HOTTEST)),
        top_k=0 if params.top_k == 1 else params.top_k,
        top_p=max(params.top_p, _TOP_P),
        min_p=min(params.min_p, _MIN_P),
        seed=params.seed + retry * _SEED_STEP,
        prompt_logprobs=None,
    )


def run_with_repairs(
    requests: Sequence[Request], run: Callable[[Sequence[Request]], Generator[tuple[str, Output], None, None]]
) -> list[list[Output]]:
    """Each request's outputs. `run` yields a batch's outputs with their request ids. It runs the retries too."""
    repairs = [Repair(request) for request in requests]
    while attempts := {repair: repair.attempt for repair in repairs if repair.attempt}:
        outputs: dict[str, list[Output]] = {attempt.id: [] for attempt in attempts.values()}
        with closing(run(list(attempts.values()))) as arriving:
            for request_id, output in arriving:
                outputs[request_id].append(output)
        for repair, attempt in attempts.items():
            repair.record(outputs[attempt.id])
    return [repair.outputs for repair in repairs]


def check_streamable(request: Request) -> None:
    if request.sampling.repetition_retries:
        raise RequestError(f"repetition_retries {RETRIES_IN_A_STREAM}.", "repetition_retries")
