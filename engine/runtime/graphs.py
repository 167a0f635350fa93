"""Decode steps through static buffers: replayed as CUDA graphs, or as recordings of the native CPU kernels."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from engine.kernels.native import recording
from engine.kernels.self_check import attempt, require_close
from engine.model.text import Batch
from engine.runtime.batch import BatchBuilder
from engine.runtime.synthetic import probe_plans, synthetic_plan
from engine.runtime.transfer import upload_into
from engine.types import Limits, StepPlan

logger = logging.getLogger(__name__)

Replay = Callable[[], torch.Tensor]

_TOLERANCE = 0.1  # the kernels are the same, but NCCL may add in another order; a stale input is off by far more


class DecodeGraphs:
    """Empty until `prepare` is called."""

    def __init__(
        self, decode: Callable[[Batch], torch.Tensor], cache: torch.Tensor, builder: BatchBuilder, limits: Limits
    ) -> None:
        self._decode, self._cache, self._builder, self._limits = decode, cache, builder, limits
        self._device = cache.device
        self.fell_back = False
        self._pack = partial(builder.pack, max_kv_length=limits.max_total_tokens)
        self._graphs: dict[int, tuple[torch.Tensor, Replay]] = {}
        self.sizes: list[int] = []

    def prepare(self, sizes: list[int], everyone: Callable[[bool], bool], native: bool = False) -> None:
        """Capture and check each size. If one fails on any rank, every rank goes without graphs.

        On a CPU, a step that is not `native` is run as it is.
        """
        if not sizes:
            return
        capture = _Capture() if captures(self._device) else None
        record = capture.record if capture else recording.record if native else lambda run: run
        prompt, probe = probe_plans(self._limits, self._builder.vocab_size)
        self._decode(self._builder.build(prompt, {}, self._device))
        for size in sorted(sizes, reverse=True):  # largest first, so that the others reuse its memory
            # What runs collectives is outside `attempt`: a rank cannot leave those halfway and carry on.
            packed = self._pack(synthetic_plan([1], self._limits.page_size), pad_to=size)
            buffer = torch.tensor(packed.values, device=self._device)
            run = partial(self._decode, packed.view(buffer, images=[]))
            if capture:
                capture.warm_up(run)
            problem = attempt(partial(self._add, size, buffer, run, record))
            if everyone(problem is None):
                problem = self._check(size, probe(size))
                if everyone(problem is None):
                    continue
            logger.warning(
                "FALLBACK: the decode graph for %d sequences failed: %s. Decoding without graphs, which is slower.",
                *(size, problem or "it failed on another shard"),
            )
            self._graphs.clear()
            self.fell_back = True
            break
        self._cache.view(torch.uint8)[
            :, :, : max(prompt.new_pages[0].pages) + 1
        ].zero_()  # a failed check leaves NaN behind
        self.sizes = sorted(self._graphs)

    def covers(self, plan: StepPlan) -> bool:
        one_token_each = len(plan.token_ids) == len(plan.chunks)
        fits = bool(self.sizes) and len(plan.chunks) <= self.sizes[-1]
        return one_token_each and fits and not plan.placements

    def run(self, plan: StepPlan) -> torch.Tensor:
        """Hidden states [sequences, hidden], valid until the next call."""
        return self._replay(self.sizes[bisect_left(self.sizes, len(plan.chunks))], plan)

    def _replay(self, size: int, plan: StepPlan) -> torch.Tensor:
        buffer, replay = self._graphs[size]
        upload_into(buffer, self._pack(plan, pad_to=size).values)
        return replay()[: len(plan.chunks)]

    def _add(self, size: int, buffer: torch.Tensor, run: Replay, record: Callable[[Replay], Replay]) -> None:
        self._graphs[size] = buffer, record(run)

    def _check(self, size: int, plan: StepPlan) -> str | None:
        """Against an eager step, on other tokens, positions, pages and lengths than those of the capture."""
        batch = self._builder.build(plan, {}, self._device)
        expected = self._decode(batch)
        # All ones is NaN in every dtype. The replay must write these slots itself.
        self._cache.view(torch.uint8).flatten(2, 3).index_fill_(2, batch.slots.long(), 255)
        return attempt(partial(require_close, self._replay(size, plan), expected, _TOLERANCE))


def captures(device: torch.device) -> bool:
    return device.type == "cuda"


class _Capture:
    """All graphs share one memory pool, and one stream, since cuBLAS keeps a workspace for each stream."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, run: Replay) -> None:
        """Libraries compile, allocate and tune on their first call with a shape, which a capture does not allow."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, run: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails would leave its own stream current
            # "thread_local", because NCCL's watchdog thread uses CUDA meanwhile.
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            output = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay
