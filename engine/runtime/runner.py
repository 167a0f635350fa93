"""`Runner`: one rank's weights, caches and image features, and the steps that it runs on them."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from engine.checkpoint.adapters import read_adapters
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.weights import Weights
from engine.config import EngineConfig
from engine.kernels.contract import NOT_FINITE, Kernels
from engine.kernels.precision import select_precision
from engine.kernels.transfer import Download, upload
from engine.layers.cache import cache_specs
from engine.layers.loader import Loader
from engine.layers.step import LayerCache
from engine.model.mtp import MtpHead
from engine.model.text import Batch, TextDecoder
from engine.model.vision import VisionEncoder
from engine.parallel.group import Group
from engine.parallel.plan import plan_shards
from engine.planning.advice import require_fit
from engine.planning.fit import plan_rank
from engine.runtime import memory
from engine.runtime.adapters import AdapterLoader
from engine.runtime.batch import BatchBuilder
from engine.runtime.cache import allocate_caches
from engine.runtime.constraints import Constraints
from engine.runtime.drafter import MtpDrafter
from engine.runtime.features import ImageFeatures
from engine.runtime.graphs import LONGEST_PREFILL, Graphs
from engine.runtime.readouts import Pooler, prompt_logprobs
from engine.runtime.sampler import Sampled, Sampler
from engine.types import LENGTH, REQUEST_INDEX, SAMPLES, SPECULATIVE_ROWS, Limits, Readout, StepPlan, StepResult

logger = logging.getLogger(__name__)

OpenWeights = Callable[[EngineConfig, ModelSpec, torch.device], Weights]


def open_files(config: EngineConfig, spec: ModelSpec, device: torch.device) -> Weights:
    return Weights(config.checkpoint.weight_files(), spec, device)


class LaunchedStep(NamedTuple):
    sampled: Sampled | None  # only on rank 0
    vision_seconds: Callable[[], float] | None
    drafts: tuple[list[str], Download] | None = None  # request ids, and the MTP head's draft for each
    readouts: dict[str, Download] | None = None

    def result(self) -> StepResult:
        """Waits for the device. Any thread may call it."""
        result = self.sampled.result() if self.sampled else StepResult({}, {}, {})
        if self.drafts:
            result = result._replace(drafts=dict(zip(self.drafts[0], self.drafts[1].read(), strict=True)))
        if self.readouts:
            readouts = {request_id: rows.wait().numpy().tobytes() for request_id, rows in self.readouts.items()}
            result = result._replace(readouts=readouts)
        return result._replace(vision_seconds=self.vision_seconds()) if self.vision_seconds else result


class Runner:
    """The constructor loads the weights without any collective, so it can fail on one rank without hanging others.

    `engine.runtime.start.start` then makes the runner ready. Every rank must call that, and every `launch`.
    """

    kernels: Kernels
    limits: Limits

    @torch.inference_mode()
    def __init__(
        self,
        config: EngineConfig,
        group: Group,
        device: torch.device,
        sharers: int = 1,
        weights: OpenWeights = open_files,
    ) -> None:
        """`sharers` counts the ranks, of every model copy, that share this rank's card or host."""
        self.config, self.group, self.device, self.sharers = config, group, device, sharers
        self.spec = spec = config.read_spec()
        self.precision = select_precision(config, device)
        self.dtype = self.precision.dtype
        self.synchronous = device.type == "cpu"  # whether a step has ended when `launch` returns
        plan = plan_shards(spec, group.size)
        self.slice = plan[group.rank]
        hardware = memory.find_hardware(config, device, sharers)
        require_fit(config, spec, hardware)
        self.budget = plan_rank(config, spec, hardware, self.slice, group.rank)

        self.adapters, given = AdapterLoader(config, spec, self.precision), read_adapters(config.lora_adapters, spec)
        load = Loader(weights(config, spec, device), group, self.precision, given, self.adapters.slots)
        started = time.monotonic()
        with memory.explaining_out_of_memory("loading the weights"):
            split, whole = None if spec.language_model_only else VisionEncoder(load, spec.vision, self.slice), None
            if self.budget.vision_copy:
                whole = VisionEncoder(replace(load, group=group.alone()), spec.vision, plan_shards(spec, 1)[0])
            self.text = TextDecoder(load, spec.text, plan, generates=not spec.pooling)
            self.pooler = None
            if spec.pooling and group.rank == 0:
                self.pooler = Pooler(load, spec, spec.pooling, config.checkpoint.metadata_folder())
            self.mtp = MtpHead(load, spec.text, self.slice, self.text) if spec.text.mtp_head else None
        logger.info("Loaded %.0f MiB of weights in %.1f s", self.budget.weights / 2**20, time.monotonic() - started)
        self.features = ImageFeatures(split, whole, group, spec.feature_size)
        self.constraints = Constraints(config.checkpoint, spec)
        self.caches: list[LayerCache] = []

    @property
    def capturable(self) -> bool:
        return self.text.capturable and (not self.mtp or self.mtp.layer.mlp.capturable)

    def allocate(self, limits: Limits) -> None:
        """Allocate, empty, everything whose size depends on the limits. Any earlier allocation is dropped."""
        text, specs = self.spec.text, cache_specs(self.spec.text, self.slice)
        self.limits = limits
        self.drafter: MtpDrafter | None = None
        self.caches.clear()
        self.caches += allocate_caches(
            specs, limits.num_pages + 1, limits.page_size, limits.num_states, self.precision.cache_dtype, self.device
        )
        self.builder = BatchBuilder(text.vocab_size, limits, self.device, self.adapters.initial_names)
        self.sampler = Sampler(self.constraints, limits, self.device)
        self.graphs = Graphs(self.forward, self.caches[: text.num_layers], self.builder, limits)
        if self.mtp:
            rows = max(limits.max_batch_prefill_tokens, LONGEST_PREFILL) + self.config.max_batch_size + SPECULATIVE_ROWS
            hidden = torch.zeros((rows, text.hidden_size), dtype=self.dtype, device=self.device)
            shared = (self.builder, self.sampler, limits)
            self.drafter = MtpDrafter(self.mtp, self.kernels, self.caches[-1], *shared, hidden)
        self._sampled: Sampled | None = None  # what the previous step sampled

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> LaunchedStep:
        """On a GPU this only queues the step, so the next can be launched before this one's result is read."""
        if self.group.rank == 0:
            self.sampler.update(plan.released, plan.admitted)
        self.adapters.install(plan.admitted, self.builder.adapter_numbers)
        self.builder.update(plan.admitted, plan.new_pages)
        for key in plan.free_images:
            self.features.pop(key, None)  # a step that was interrupted may not have made them
        timer = None
        if plan.encode_images:
            timer = self.features.encode(plan.encode_images, self.kernels, self.builder.adapter_numbers)
        if plan.num_pending and self.synchronous:
            plan = self._without_ended(plan)
        if not len(plan.chunks):
            self._sampled = None
            return LaunchedStep(None, timer)
        hidden, to_read = self._hidden_states(plan)
        readouts = self._read(plan.readouts, to_read) if plan.readouts else None
        self._sampled, drafts = self._sample(plan, hidden), None
        if self.drafter:
            drafts = self.drafter.follow(plan, self._sampled.tokens if self._sampled else None, self.features)
        return LaunchedStep(self._sampled, timer, (list(plan.to_draft), drafts) if drafts else None, readouts)

    def forward(self, batch: Batch) -> torch.Tensor:
        if not self.drafter:
            return self.text(batch, self.caches, self.kernels)
        hidden = self.text(replace(batch, sampled_rows=None), self.caches, self.kernels)
        self.drafter.remember(hidden)
        return hidden if batch.sampled_rows is None else hidden.index_select(0, batch.sampled_rows)

    def _hidden_states(self, plan: StepPlan) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the decoder. Returns the states of the chunks that sample, and those of the readouts' rows."""
        feed = partial(self._feed, plan) if plan.num_pending else None
        if not plan.readouts or self.spec.task in ("embed", "rerank"):  # those read just the rows that would sample
            hidden = self.graphs.run(plan, self.features, feed)
            return hidden, hidden
        batch = self.builder.build(plan, self.features)
        if feed:
            feed(batch.token_ids)
        every_row = self.forward(replace(batch, sampled_rows=None))
        last_rows = plan.chunks[:, LENGTH].cumsum()[plan.chunks[:, SAMPLES] > 0] - 1
        to_read = torch.cat([every_row.narrow(0, each.row, each.length) for each in plan.readouts])
        return every_row.index_select(0, upload(last_rows, self.device)), to_read

    def _read(self, readouts: list[Readout], hidden: torch.Tensor) -> dict[str, Download]:
        """Only rank 0 has results."""
        lengths, results = [readout.length for readout in readouts], []
        if self.pooler:
            results += self.pooler(hidden, self.builder.row_adapters(readouts)).split(lengths)
        elif not self.spec.pooling:
            for readout, rows in zip(readouts, hidden.split(lengths), strict=True):
                if (found := prompt_logprobs(self.text, rows, readout, self.config.max_batch_size)) is not None:
                    results.append(found)
        return {readout.request_id: Download(rows) for readout, rows in zip(readouts, results, strict=False)}

    def _sample(self, plan: StepPlan, hidden: torch.Tensor) -> Sampled | None:
        if self.spec.pooling or not len(hidden) or (logits := self.text.logits(hidden)) is None:
            return None
        return self.sampler.sample(self.kernels.sample, logits, plan.chunks[plan.chunks[:, SAMPLES] > 0], plan.drafts)

    def _feed(self, plan: StepPlan, token_ids: torch.Tensor) -> None:
        """Fill in the tokens that the previous step sampled, without copying them to the host."""
        token_ids = token_ids[: plan.num_pending]
        if sampled := self._sampled:
            rows, tokens = _rows_in(sampled, plan), sampled.tokens
            if len(rows) != len(sampled.request_indices):
                tokens = tokens[upload(rows, self.device)]
            token_ids.copy_(tokens).clamp_(min=0)
        self.group.broadcast(token_ids)

    def _without_ended(self, plan: StepPlan) -> StepPlan:
        """On a CPU the previous tokens are ready: fill them in, and drop the rows of sequences that they ended."""
        token_ids = plan.token_ids.copy()
        if sampled := self._sampled:
            token_ids[: plan.num_pending] = np.array(sampled.next_inputs())[_rows_in(sampled, plan)]
        self.group.broadcast(torch.from_numpy(token_ids[: plan.num_pending]))
        plan = replace(plan, token_ids=token_ids, num_pending=0)
        if not len(ended := np.flatnonzero(token_ids == NOT_FINITE)):
            return plan
        kept = {
            name: np.delete(getattr(plan, name), ended, 0) for name in ("chunks", "token_ids", "positions", "states")
        }
        placements = [place._replace(row=place.row - len(ended)) for place in plan.placements]
        readouts = [readout._replace(row=readout.row - len(ended)) for readout in plan.readouts]
        return replace(plan, placements=placements, readouts=readouts, **kept)


def _rows_in(sampled: Sampled, plan: StepPlan) -> list[int]:
    """The row in which the previous step sampled each pending token. Sequences keep their order between steps."""
    row_of = {request_index: row for row, request_index in enumerate(sampled.request_indices)}
    return [row_of[request_index] for request_index in plan.chunks[: plan.num_pending, REQUEST_INDEX].tolist()]
