"""`Runner`: one rank's weights, KV cache and image features, and the steps that it runs on them."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from engine.checkpoint.adapters import read_adapters
from engine.checkpoint.weights import Weights
from engine.config import EngineConfig
from engine.errors import DoesNotFit, SetupError
from engine.kernels.precision import select_precision
from engine.kernels.select import NATIVE, PLAIN, describe, select_kernels
from engine.kernels.self_check import Shapes
from engine.model.loader import Loader
from engine.model.text import Batch, TextDecoder
from engine.model.vision import VisionEncoder
from engine.parallel.group import Group
from engine.parallel.plan import plan_shards
from engine.planning.advice import require_fit
from engine.planning.fit import plan_rank
from engine.planning.sizes import LargestStep, largest_step
from engine.runtime import memory
from engine.runtime.batch import BatchBuilder
from engine.runtime.constraints import Constraints
from engine.runtime.graphs import DecodeGraphs, captures
from engine.runtime.sampler import ENDED, Sampler
from engine.runtime.synthetic import blank_image, clean_up, synthetic_plan
from engine.runtime.transfer import download, upload
from engine.types import LENGTH, SAMPLES, SEAT, Image, InUse, Limits, StepPlan, StepResult

logger = logging.getLogger(__name__)


class Runner:
    """Loading makes no collective call, so it can fail on one rank alone. `start` and `step` need every rank."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, group: Group, device: torch.device, sharers: int = 1) -> None:
        """`sharers` counts the ranks, of every model copy, that share this rank's card or host."""
        self.config, self.group, self.device, self._sharers = config, group, device, sharers
        self.spec = config.read_spec()
        self.precision = select_precision(config, device)
        self.dtype = self.precision.dtype
        plan = plan_shards(self.spec, group.size)
        self.slice = plan[group.rank]
        hardware = memory.find_hardware(config, device, sharers)
        require_fit(config, self.spec, hardware)
        self.budget = plan_rank(config, self.spec, hardware, self.slice, group.rank)

        weights = Weights(config.checkpoint.weight_files(), self.spec, device)
        load = Loader(weights, group, self.precision, read_adapters(config.lora_adapters, self.spec))
        started = time.monotonic()
        with _explaining_out_of_memory("loading the weights"):
            self.vision = VisionEncoder(load, self.spec.vision, self.slice)
            self.text = TextDecoder(load, self.spec.text, plan)
        logger.info("Loaded %.0f MiB of weights in %.1f s", self.budget.weights / 2**20, time.monotonic() - started)

        self.features: dict[str, torch.Tensor] = {}
        self._request_ids: dict[int, str] = {}  # by seat
        self.vision_seconds = 0.0  # of the last step
        self.constraints = Constraints(config.checkpoint, self.spec)
        self.sampler = Sampler(self.constraints)
        self.graphs: DecodeGraphs | None = None
        self.allocate_cache(num_pages=0)

    @torch.inference_mode()
    def start(self) -> Limits:
        """Choose kernels, warm up, size the cache and capture graphs."""
        config, device = self.config, self.device
        self._require_one_dtype()
        self.kernels = select_kernels(config.attention_backend, self._shapes(), device, self.dtype, self._everyone)
        with _explaining_out_of_memory("trying the largest step"):
            self.rehearse(LargestStep(image_tokens=4, prefill_tokens=8, sequences=2))
            cache_tokens = self.group.minimum(self._room_for_cache(), device)
        limits = config.limits(self.spec, cache_tokens)
        with _explaining_out_of_memory("allocating the KV cache"):
            self.allocate_cache(limits.num_pages)
            self.graphs = DecodeGraphs(self._decode, self.cache, self.builder, limits)
            self.graphs.prepare(self._graph_sizes(), self._everyone, self._recordable())
        if self.group.rank == 0:
            self.constraints.warm_up()
            config.warn_about(limits, self.spec)
            logger.info("Kernels: %s. Decode graphs: %s.", describe(self.kernels), self.graphs.sizes or "none")
            logger.info(
                "Model ready: %d %s shard(s), %s, KV cache of %d tokens, requests of up to %d",
                *(self.group.size, device.type, self.precision),
                *(limits.num_pages * limits.page_size, limits.max_total_tokens),
            )
        return limits

    @torch.inference_mode()
    def step(self, plan: StepPlan) -> StepResult:
        """Only rank 0's result holds the tokens."""
        if self.group.rank == 0:
            self.sampler.update(plan.released, plan.admitted)
            self._request_ids |= {new.seat: new.request_id for new in plan.admitted}
        self.builder.seat(plan.admitted)
        for key in plan.free_images:
            self.features.pop(key, None)  # a step that was interrupted may not have made them
        self.vision_seconds = self._encode(plan.encode_images) if plan.encode_images else 0.0
        if plan.ahead:
            plan = self._with_last_tokens(plan)
        if not len(plan.chunks):
            return StepResult({}, {}, {})

        if self.graphs and self.graphs.covers(plan):
            hidden = self.graphs.run(plan)
        else:
            hidden = self._decode(self.builder.build(plan, self.features, self.device))

        sampling = plan.chunks[:, SAMPLES].nonzero()[0]
        if not len(sampling):
            return StepResult({}, {}, {})
        if len(sampling) < len(hidden):
            hidden = hidden.index_select(0, upload(plan.chunks[:, LENGTH].cumsum()[sampling] - 1, self.device))
        if (logits := self.text.logits(hidden)) is None:
            return StepResult({}, {}, {})
        return self.sampler.sample(logits, self._requests_in(plan.chunks[sampling]), plan.drafts)

    def in_use(self) -> InUse:
        assert self.graphs
        return InUse(describe(self.kernels), self.graphs.sizes, self.kernels.fell_back or self.graphs.fell_back)

    def rehearse(self, size: LargestStep) -> None:
        """Run a made-up step of this size, and leave nothing behind."""
        lengths = [size.prefill_tokens] + [1] * (size.sequences - 1)
        adapter = next(iter(self.spec.adapters), None)
        image = replace(blank_image(size.image_tokens, self.spec.vision), adapter=adapter)
        plan = synthetic_plan(lengths, self.config.page_size, [image])
        plan.admitted = [new._replace(adapter=adapter) for new in plan.admitted]
        self.step(plan)
        self.step(clean_up(plan))

    def allocate_cache(self, num_pages: int) -> None:
        text, page_size = self.spec.text, self.config.page_size
        shape = (text.num_layers, 2, num_pages + 1, page_size, len(self.slice.kv_heads), text.head_size)
        # A CPU commits memory only as pages are written. GPU kernels may read past a sequence's end.
        allocate = torch.empty if self.device.type == "cpu" else torch.zeros
        self.cache = allocate(shape, dtype=self.precision.cache_dtype, device=self.device)
        self.builder = BatchBuilder(text.vocab_size, num_pages, page_size, self.spec.adapters)

    def _with_last_tokens(self, plan: StepPlan) -> StepPlan:
        """Completes a plan that was made ahead, and leaves out the sequences that the last step ended."""
        token_ids = np.zeros(len(plan.chunks), np.int32)
        if self.group.rank == 0:
            token_ids[:] = self.sampler.last_tokens(self._requests_in(plan.chunks))
        if self.group.size > 1:
            shared = upload(token_ids, self.device)
            self.group.broadcast(shared)
            if self.group.rank:  # the step's one wait for the device on this rank
                token_ids = np.array(download(shared), np.int32)
        live = token_ids != ENDED
        if live.all():
            return replace(plan, token_ids=token_ids)
        return replace(plan, chunks=plan.chunks[live], token_ids=token_ids[live], positions=plan.positions[live])

    def _requests_in(self, chunks: np.ndarray) -> list[str]:
        return [self._request_ids[seat] for seat in chunks[:, SEAT].tolist()]

    def _encode(self, images: list[Image]) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        adapters = [self.builder.adapter_numbers[image.adapter] for image in images]
        for image, features in zip(images, self.vision(images, self.kernels, adapters), strict=True):
            # A view would keep the whole pass's features alive for as long as one image is cached.
            self.features[image.key] = features.clone() if len(images) > 1 else features
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.perf_counter() - started

    def _decode(self, batch: Batch) -> torch.Tensor:
        return self.text(batch, self.cache, self.kernels)

    def _require_one_dtype(self) -> None:
        """Each rank chose for its own machine, and a sum would read one dtype's bytes as another's."""
        mine = (torch.float32, torch.bfloat16, torch.float16).index(self.dtype)
        if self.group.minimum(mine, self.device) != -self.group.minimum(-mine, self.device):
            raise SetupError(
                "The shards chose different dtypes, as their hardware differs or one has no C++ compiler. Set --dtype."
            )

    def _everyone(self, passed: bool) -> bool:
        return bool(self.group.minimum(passed, self.device))

    def _shapes(self) -> Shapes:
        text, mine = self.spec.text, self.slice
        attention = (len(mine.heads), len(mine.kv_heads), text.head_size)
        vision = (len(mine.vision_heads), self.spec.vision.head_size)
        narrow = None if self.precision.cache_dtype == self.dtype else self.precision.cache_dtype
        return Shapes(text.hidden_size, len(mine.mlp), *attention, *vision, self.config.page_size, narrow)

    def _room_for_cache(self) -> int:
        config, spec = self.config, self.spec
        if self.device.type == "cpu":
            return memory.cpu_cache_tokens(config, spec, self.budget)
        run = partial(self.rehearse, largest_step(config, spec))
        measured = memory.cuda_cache_tokens(config, spec, self.budget, self.dtype.itemsize, run)
        return measured // self._sharers

    def _recordable(self) -> bool:
        native = self.precision.native and set(self.kernels.back_ends.values()) == {NATIVE}
        return native and self.group.size == 1 and not self.spec.text.experts

    def _graph_sizes(self) -> list[int]:
        sizes = self.config.graph_sizes()
        if self.config.cuda_graphs is None and self.device.type == "cpu" and not self._recordable():
            return []
        if sizes and captures(self.device) and self.spec.text.experts:
            logger.warning("Decoding without graphs, which cannot hold the choice of experts.")
            return []
        if (
            sizes
            and captures(self.device)
            and not (self.group.capturable and self.kernels.back_ends["decode"] != PLAIN)
        ):
            logger.warning("Decoding without graphs, which cannot hold plain torch attention or gloo's collectives.")
            return []
        return sizes


@contextmanager
def _explaining_out_of_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DoesNotFit(
            f"The GPU ran out of memory while {doing}. Raise --num-shard, or lower --max-pixels, "
            "--max-batch-prefill-tokens or --cuda-memory-fraction."
        ) from None
