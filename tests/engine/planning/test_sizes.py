"""Predicted bytes against those that the real model code allocates."""

import gc

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from engine.config import EngineConfig
from engine.parallel.plan import plan_shards
from engine.planning import sizes
from engine.planning.sizes import LargestStep
from engine.planning.weights import Storage, rank_bytes
from engine.runtime.synthetic import blank_image, synthetic_plan
from scripts.models.standin_families import FAMILIES
from tests.support.published import SIZES, LiveBytes, weightless_rank, write_config, write_shallow

pytest.importorskip("triton")


@pytest.mark.parametrize("name", SIZES)
def test_the_whole_model_has_the_parameters_that_transformers_counts(tmp_path, name):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(write_config(name, tmp_path)))
    spec = EngineConfig(str(tmp_path)).read_spec()
    assert rank_bytes(spec, plan_shards(spec, 1)[0], 0, Storage(1, 1)) == model.num_parameters()


def assert_takes_what_was_planned(runner, live, unplanned=0):
    spec, limits, encoders = runner.spec, runner.limits, 1 + bool(runner.features.whole)
    # The pixels' mean and deviation, and each rope's frequencies and axes.
    constants = encoders * 2 * 3 * 4 + (spec.text.rotary_size + encoders * spec.vision.head_size) // 2 * (4 + 8)
    pages = sum(pages.nbytes for cache in runner.caches for pages in cache.pages)
    assert pages == (limits.num_pages + 1) * limits.page_size * runner.budget.kv_bytes_per_token
    tables = runner.builder._page_table.nbytes + runner.sampler._penalties._tokens.nbytes
    assert tables <= sizes.table_bytes(runner.config, spec)
    states = limits.num_states * runner.budget.bytes_per_state
    assert live.now - pages - states - tables - constants - unplanned == runner.budget.weights


@pytest.mark.parametrize("slots", [{}, {"allow_runtime_lora_updating": True, "max_loras": 3}], ids=["plain", "slots"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_what_was_planned(monkeypatch, standin, family, slots):
    config = EngineConfig(str(standin(family)), device="cuda", dtype="bfloat16", num_shard=3, **slots)
    with LiveBytes() as live:
        runner, *_ = weightless_rank(monkeypatch, config, 1)
    gc.collect()
    assert_takes_what_was_planned(runner, live)


@pytest.mark.parametrize("model", ["7b-awq", "7b-nf4", "7b-fp8", "7b-qwen2.5", "30b-a3b"])
def test_quantized_and_padded_weights_take_what_was_planned(monkeypatch, tmp_path, model):
    with LiveBytes() as live:
        runner, *_ = weightless_rank(monkeypatch, EngineConfig(write_shallow(model, tmp_path), device="cuda"))
    gc.collect()
    assert_takes_what_was_planned(runner, live, unplanned=2 * 4 * 16 * 4 * (model == "7b-nf4"))  # each layer's table


@pytest.mark.parametrize(
    ("name", "num_shard", "rank"), [("2B", 1, 0), ("2B", 3, 2), ("7B", 2, 0), ("7B", 28, 27), ("72B", 8, 1)]
)
def test_weights_and_cache_equal_what_is_allocated(monkeypatch, tmp_path, name, num_shard, rank):
    config = EngineConfig(write_config(name, tmp_path), device="cuda", dtype="bfloat16", num_shard=num_shard)
    with LiveBytes() as live:
        runner, *_ = weightless_rank(monkeypatch, config, rank)
    gc.collect()
    assert_takes_what_was_planned(runner, live)


@pytest.mark.parametrize("step", [LargestStep(16384, 4096, 128), LargestStep(2691, 20000, 16)], ids=["default", "long"])
@pytest.mark.parametrize(("name", "num_shard"), [("2B", 1), ("2B", 4), ("7B", 1), ("7B", 2), ("72B", 8)])
def test_each_peak_is_within_15_percent(monkeypatch, tmp_path, name, num_shard, step):
    config = EngineConfig(write_config(name, tmp_path), device="cuda", dtype="bfloat16", num_shard=num_shard)
    runner, *_ = weightless_rank(monkeypatch, config, 0)
    predicted = sizes.step_peaks(runner.spec, runner.slice, 0, step, 2)
    image = blank_image(step.image_tokens, runner.spec.vision)
    plan = synthetic_plan([step.prefill_tokens] + [1] * (step.sequences - 1), runner.limits, [image])
    runner.sampler.update([], plan.admitted)

    measured = []
    with torch.inference_mode(), LiveBytes() as live:

        def part(run):
            live.peak = live.now
            result = run()
            measured.append(live.peak)
            return result

        [features] = part(lambda: runner.features.split([image], runner.kernels))
        hidden = part(lambda: runner.forward(runner.builder.build(plan, {image.key: features})))
        part(lambda: runner.sampler.sample(runner.kernels.sample, runner.text.logits(hidden), plan.chunks, {}))
    assert [p / m for p, m in zip(predicted, measured, strict=True)] == pytest.approx([1, 1, 1], abs=0.15)
