"""Makes a loaded `Runner` ready: chooses kernels, warms up, sizes the KV cache and captures graphs."""

import logging
from dataclasses import replace
from functools import partial

import torch

from engine.errors import SetupError
from engine.kernels.select import NATIVE, PLAIN, TRITON, describe, page_size_for, select_kernels
from engine.kernels.self_check import DeltaShapes, Shapes, run_tuning_trials
from engine.planning.fit import RankPlan, with_states_that_fit
from engine.planning.sizes import LargestStep, largest_step
from engine.runtime import memory
from engine.runtime.batch import Padding
from engine.runtime.graphs import Graphs, captures, paddings
from engine.runtime.runner import Runner
from engine.runtime.synthetic import COSTLIEST_SAMPLING, blank_image, clean_up, synthetic_plan
from engine.types import InUse, Limits, Sampling

logger = logging.getLogger(__name__)

_LARGEST_TUNED_IMAGE = 1024  # tokens


@torch.inference_mode()
def start(runner: Runner) -> Limits:
    """Every rank must call it."""
    config, group, everyone = runner.config, runner.group, partial(_everyone, runner)
    _require_one_dtype(runner)
    if not everyone(runner.features.whole is not None):
        runner.features.whole = None
    runner.kernels = select_kernels(config.attention_backend, shapes_of(runner), runner.device, runner.dtype, everyone)
    page_size = page_size_for(runner.kernels, config.page_size)
    with memory.explaining_out_of_memory("trying the largest step"):
        runner.allocate(config.warm_up_limits(page_size, runner.spec))
        warm_up(runner)
        budget = runner.budget if runner.device.type == "cpu" else _measured_budget(runner)
    runner.budget = budget = budget.with_states(group.minimum(budget.num_states, runner.device))
    own = memory.cpu_cache_tokens(config, runner.spec, budget) if runner.device.type == "cpu" else budget.cache_tokens
    cache_tokens = group.minimum(own, runner.device)
    limits = config.limits(runner.spec, cache_tokens, page_size, budget.num_states)
    with memory.explaining_out_of_memory("allocating the KV cache"):
        runner.allocate(limits)
        shapes = graph_shapes(runner)
        for graphs in _all_graphs(runner):
            graphs.prepare(shapes, everyone, _recordable(runner))
    if group.rank == 0:
        if not runner.spec.pooling:
            runner.constraints.warm_up()
        config.warn_about(limits, runner.spec)
        if limits.num_states:
            counts = (limits.num_states, limits.max_batch_size)
            logger.info("Recurrent states: %d, for up to %d running requests, their drafts and snapshots.", *counts)
        if limits.speculate:
            logger.info("Drafts come from %s.", "the checkpoint's MTP head" if limits.mtp_head else "n-grams")
        logger.info("Kernels: %s. Decode graphs: %s.", describe(runner.kernels), runner.graphs.sizes or "none")
        logger.info(
            "Model ready: %d %s shard(s), %s, KV cache of %d tokens, requests of up to %d",
            *(group.size, runner.device.type, runner.precision),
            *(limits.num_pages * limits.page_size, limits.max_total_tokens),
        )
    return limits


def in_use(runner: Runner) -> InUse:
    fell_back = any(part.fell_back for part in (runner.kernels, runner.precision, runner.group))
    fell_back |= any(graphs.fell_back for graphs in _all_graphs(runner))
    return InUse(describe(runner.kernels), runner.graphs.sizes, fell_back)


def warm_up(runner: Runner) -> None:
    """On a GPU, run every variant of every Triton kernel now, so that none is tuned or compiled in a request."""
    if runner.device.type == "cpu" or not runner.precision.triton:
        image_tokens = 0 if runner.spec.language_model_only else 4
        dummy_run(runner, LargestStep(image_tokens, prefill_tokens=min(8, runner.limits.longest_row), sequences=2))
        return
    from engine.kernels.triton.tuning import tuning

    largest = largest_step(runner.config, runner.spec)
    with tuning(runner.device):
        shapes = shapes_of(runner)._replace(page_size=runner.limits.page_size)
        run_tuning_trials(runner.kernels, shapes, runner.device, runner.dtype)
        # Matmuls are tuned for each power of two of rows. The last layer sees one row per sequence, not per token.
        tokens = max(largest.prefill_tokens, largest.sequences, min(largest.image_tokens, _LARGEST_TUNED_IMAGE))
        for count in (1 << shift for shift in reversed(range(tokens.bit_length() + 1))):
            image_tokens = min(count, largest.image_tokens, _LARGEST_TUNED_IMAGE)
            step = LargestStep(image_tokens, min(count, largest.prefill_tokens), 1)
            dummy_run(runner, step, Sampling(max_tokens=1))
            if count < 2 * largest.sequences:
                dummy_run(runner, LargestStep(0, 1, min(count, largest.sequences)))


@torch.inference_mode()
def dummy_run(runner: Runner, size: LargestStep, sampling: Sampling = COSTLIEST_SAMPLING) -> None:
    """Run a made-up step of this size, and leave nothing behind."""
    lengths = [size.prefill_tokens] + [1] * (size.sequences - 1)
    adapter = next(iter(runner.adapters.initial_names), None)
    images = [replace(blank_image(size.image_tokens, runner.spec.vision), adapter=adapter)] if size.image_tokens else []
    plan = synthetic_plan(lengths, runner.limits, images, runner.spec.text.vocab_size)
    plan.admitted = [new._replace(adapter=adapter, sampling=sampling) for new in plan.admitted]
    runner.launch(plan)
    if images and runner.features.whole and size.image_tokens <= runner.limits.max_batch_prefill_tokens:
        runner.features.whole(images, runner.kernels, [runner.builder.adapter_numbers[adapter]])
    runner.launch(clean_up(plan))


def shapes_of(runner: Runner) -> Shapes:
    text, shard, precision = runner.spec.text, runner.slice, runner.precision
    attention = (len(shard.heads), len(shard.kv_heads), text.head_size)
    vision = (len(shard.vision_heads), runner.spec.vision.head_size)
    cache_dtype = None if precision.cache_dtype == runner.dtype else precision.cache_dtype
    shapes = Shapes(text.hidden_size, len(shard.mlp), *attention, *vision, runner.config.page_size, cache_dtype)
    if linear := text.linear_attention:
        key_heads = max(1, len(shard.linear_heads))
        heads = (key_heads, key_heads * linear.value_heads // linear.key_heads)
        shapes = shapes._replace(delta=DeltaShapes(*heads, linear.key_size, linear.value_size, linear.conv_width))
    return shapes._replace(rotary_size=text.rotary_size)


def graph_shapes(runner: Runner) -> list[Padding]:
    """Every rank must call it."""
    config = replace(runner.config, max_batch_size=runner.limits.max_batch_size)  # too few states may have lowered it
    back_ends, sizes = runner.kernels.back_ends, config.graph_sizes()
    if config.cuda_graphs is None and runner.device.type == "cpu" and not _recordable(runner):
        return []
    if sizes and captures(runner.device):
        if not _everyone(runner, runner.capturable):
            logger.warning("Decoding without graphs, since the experts run one by one.")
            return []
        if not runner.group.capturable or PLAIN in (back_ends["decode"], back_ends.get("delta_decode")):
            logger.warning("Decoding without graphs, which cannot hold plain torch attention or gloo's collectives.")
            return []
    # Only Triton's prefill kernels read the lengths on the device, which a graph needs.
    prefill = captures(runner.device) and back_ends["prefill"] == back_ends.get("delta_prefill", TRITON) == TRITON
    shapes = paddings(sizes, runner.limits, prefill, adapters=bool(runner.adapters.initial_names))
    return [shape for shape in shapes if shape.prefills or not runner.spec.pooling]  # a pooling model never decodes


def _all_graphs(runner: Runner) -> list[Graphs]:
    return [runner.graphs, runner.drafter.graphs] if runner.drafter else [runner.graphs]


def _everyone(runner: Runner, passed: bool) -> bool:
    return bool(runner.group.minimum(passed, runner.device))


def _require_one_dtype(runner: Runner) -> None:
    """Each rank picks a dtype for its own hardware. If they differed, an all-reduce would misread the bytes."""
    own = (torch.float32, torch.bfloat16, torch.float16).index(runner.dtype)
    if runner.group.minimum(own, runner.device) != -runner.group.minimum(-own, runner.device):
        raise SetupError(
            "The shards chose different dtypes, as their hardware differs or one has no C++ compiler. Set --dtype."
        )


def _measured_budget(runner: Runner) -> RankPlan:
    """The plan, with the room that the GPU really has for the KV cache and the states."""
    config, spec = runner.config, runner.spec

    def run_largest_steps() -> None:
        largest = largest_step(config, spec)
        dummy_run(runner, largest)
        if runner.features.whole:
            dummy_run(runner, largest._replace(image_tokens=min(largest.image_tokens, config.max_batch_prefill_tokens)))

    measured = memory.cuda_cache_tokens(config, spec, runner.budget, runner.dtype.itemsize, run_largest_steps)
    room = measured // runner.sharers * runner.budget.kv_bytes_per_token
    return with_states_that_fit(config, spec, replace(runner.budget, num_states=0, room=room))


def _recordable(runner: Runner) -> bool:
    back_ends = {name for role, name in runner.kernels.back_ends.items() if role != "sample"}
    return runner.precision.native and back_ends == {NATIVE} and runner.group.size == 1 and runner.capturable
