"""Replays small steps from static buffers, as CUDA graphs or as recordings of the native CPU kernels."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from engine.kernels.native import recording
from engine.kernels.self_check import attempt, require_close
from engine.kernels.transfer import upload, upload_into
from engine.layers.step import LayerCache
from engine.model.text import Batch
from engine.runtime.batch import BatchBuilder, PackedBatch, Padding
from engine.runtime.synthetic import probe_plans, synthetic_plan
from engine.types import LENGTH, REQUEST_INDEX, SAMPLES, Limits, StepPlan

logger = logging.getLogger(__name__)

Replay = Callable[[], torch.Tensor]

# A longer step keeps the GPU busy for longer than the host takes to launch it, so a graph would gain nothing.
LONGEST_PREFILL = 512
_PREFILL_TOKENS = (16, 32, 64, 128, 192, 256, 384, LONGEST_PREFILL)
_MOST_PREFILLS = 8
_TOLERANCE = 0.1  # the kernels are the same, but NCCL may add in another order; a stale input is off by far more


def paddings(decode_sizes: list[int], limits: Limits, prefill: bool, adapters: bool) -> list[Padding]:
    """List the graphs to capture. Those with LoRA are separate, so that a step without it does not pay for it."""
    shapes = [Padding(size, size) for size in decode_sizes]
    if prefill and decode_sizes:  # padding takes one more sequence
        sizes = [size for size in _PREFILL_TOKENS if size <= limits.longest_row]
        shapes += [Padding(size, min(size, decode_sizes[-1] + 1), _MOST_PREFILLS + 1) for size in sizes]
    return [
        shape._replace(adapters=adapted) for shape in shapes for adapted in ([False, True] if adapters else [False])
    ]


class Graphs:
    """The captured graphs. There are none until `prepare` is called."""

    def __init__(
        self, forward: Callable[[Batch], torch.Tensor], caches: list[LayerCache], builder: BatchBuilder, limits: Limits
    ) -> None:
        self._forward, self._builder, self._limits = forward, builder, limits
        self._pages = [pages.view(torch.uint8) for cache in caches for pages in cache.pages]
        self._device = self._pages[0].device
        self.fell_back = False
        self._graphs: dict[Padding, tuple[torch.Tensor, Replay]] = {}  # smallest first

    @property
    def sizes(self) -> list[int]:
        """The batch sizes of the decode graphs."""
        return [padding.tokens for padding in self._graphs if not (padding.prefills or padding.adapters)]

    def prepare(self, shapes: list[Padding], everyone: Callable[[bool], bool], native: bool = False) -> None:
        """Capture and check each shape. If one fails on any rank, every rank goes without graphs.

        On a CPU without `native` kernels nothing is recorded, and the padded step runs eagerly.
        """
        if not shapes:
            return
        builder = self._builder
        capture = _Capture() if captures(self._device) else None
        record = capture.record if capture else recording.record if native else lambda run: run
        prompt, probe = probe_plans(self._limits, builder.vocab_size)
        # Largest first, so that the others reuse its memory.
        for padding in sorted(shapes, key=lambda shape: (shape.adapters, shape.tokens), reverse=True):
            # Code with collectives stays outside `attempt`, since a rank cannot abandon one halfway and carry on.
            adapter = list(builder.adapter_numbers)[padding.adapters]
            if not self._graphs or builder.uses_adapters(prompt) != padding.adapters:
                builder.update([prompt.admitted[0]._replace(adapter=adapter)], prompt.new_pages)
                self._forward(builder.build(prompt, {}))
            blank = synthetic_plan([1], self._limits)
            blank.chunks[0, REQUEST_INDEX] = self._limits.max_batch_size  # scratch, to spare the prompt's pages
            packed = builder.pack(blank, padding)
            buffer = torch.tensor(packed.values, device=self._device)
            run = partial(self._run, packed, buffer)
            if capture:
                capture.warm_up(run)
            problem = attempt(partial(self._add, padding, buffer, run, record))
            if everyone(problem is None):
                problem = self._check(padding, probe(padding.tokens, bool(padding.prefills)))
                if everyone(problem is None):
                    continue
            kind = f"prefill graph for {padding.tokens} tokens" if padding.prefills else None
            logger.warning(
                "FALLBACK: the %s failed: %s. Decoding without graphs, which is slower.",
                *(kind or f"decode graph for {padding.tokens} sequences", problem or "it failed on another shard"),
            )
            self._graphs.clear()
            self.fell_back = True
            break
        for pages in self._pages:
            pages[: max(prompt.new_pages[0].pages) + 1].zero_()  # a failed check leaves NaN behind
        self._graphs = dict(sorted(self._graphs.items()))

    def run(
        self, plan: StepPlan, features: Mapping[str, torch.Tensor], feed: Callable[[torch.Tensor], None] | None = None
    ) -> torch.Tensor:
        """Run a step, through a graph if one holds it. Returns the hidden state of each chunk that samples.

        `feed` may first fill in some of the token ids on the device.
        """
        if padding := self.covering(plan):
            token_ids, run = self.load(padding, plan)
        else:
            batch = self._builder.build(plan, features)
            token_ids, run = batch.token_ids, partial(self._forward, batch)
        if feed:
            feed(token_ids)
        hidden, sampling = run(), plan.chunks[:, SAMPLES].nonzero()[0]
        if len(plan.token_ids) == len(plan.chunks) > len(sampling):  # a prompt chunk of one token samples nothing
            return hidden.index_select(0, upload(sampling, self._device))
        return hidden[: len(sampling)]

    def covering(self, plan: StepPlan) -> Padding | None:
        """The smallest graph that holds the step."""
        if plan.placements or not self._graphs:
            return None
        tokens, sequences, adapters = len(plan.token_ids), len(plan.chunks), self._builder.uses_adapters(plan)
        prefills = np.count_nonzero(plan.chunks[:, LENGTH] > 1) if tokens > sequences else 0
        for padding in self._graphs:
            fits = (sequences < padding.sequences and prefills < padding.prefills) if prefills else not padding.prefills
            if fits and tokens <= padding.tokens and adapters == padding.adapters:
                return padding
        return None

    def load(self, padding: Padding, plan: StepPlan) -> tuple[torch.Tensor, Replay]:
        """Fill the graph's inputs. Returns its token ids and its replay function. Each replay overwrites the output."""
        buffer, replay = self._graphs[padding]
        upload_into(buffer, self._builder.pack(plan, padding).values)
        return buffer[: padding.tokens], replay

    def _run(self, packed: PackedBatch, buffer: torch.Tensor) -> torch.Tensor:
        return self._forward(self._builder.unpack(packed, buffer, images=[]))

    def _add(self, padding: Padding, buffer: torch.Tensor, run: Replay, record: Callable[[Replay], Replay]) -> None:
        self._graphs[padding] = buffer, record(run)

    def _check(self, padding: Padding, plan: StepPlan) -> str | None:
        """Compare a replay with an eager step, using other tokens, positions, pages and lengths than the capture.

        The eager step is padded the same way, because with different rounding a router could choose other experts.
        """
        packed = self._builder.pack(plan, padding)
        batch = self._builder.unpack(packed, upload(packed.values, self._device), images=[])
        expected, slots = self._forward(batch), batch.slots.long()
        for pages in self._pages:  # 0xFF bytes are NaN in every dtype, so the replay has to write these slots itself
            pages.flatten(0, 1).index_fill_(0, slots, 255)
        return attempt(partial(require_close, self.load(padding, plan)[1](), expected, _TOLERANCE))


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
