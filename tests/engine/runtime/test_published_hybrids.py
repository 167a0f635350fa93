"""The published Qwen3.5, 3.6 and 3.8 models at full width, on tensors without memory."""

import gc
import json
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from engine.config import EngineConfig
from engine.planning import sizes
from engine.planning.fit import GIB, Hardware, fullest_rank
from engine.runtime.synthetic import synthetic_plan
from scripts.gpu_check.checkpoints import write_without_weights
from tests.support.mixed_load import RULES, add_request
from tests.support.published import LiveBytes, core_over, cut_short, weightless_rank, write_shallow
from tests.support.waits import MadeOnTheDevice, noting_waits

CONFIGS = {
    path.parent.name: config
    for path in sorted(Path(__file__).parents[4].glob("shared/data/checkpoints/*/config.json"))
    if (config := json.loads(path.read_text()))["model_type"].startswith("qwen3_5")
}
OURS = "our 27B"  # which is there without that folder too


def gpu_config(folder, **settings):
    return EngineConfig(str(folder), device="cuda", dtype="bfloat16", **settings)


@pytest.fixture(params=[OURS, *CONFIGS])
def folder(request, tmp_path):
    write_without_weights("3.5-27b", tmp_path)
    if request.param != OURS:  # ModelOpt's format is refused, but the configs that have it give Qwen3.6's shapes
        config = {key: value for key, value in CONFIGS[request.param].items() if key != "quantization_config"}
        (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_whole_model_is_planned_on_eight_h200s(folder):
    config = gpu_config(folder, num_shard=8)
    spec = config.read_spec()
    plan, linear = fullest_rank(config, spec, Hardware(True, 140 * GIB)), spec.text.linear_attention
    assert len(linear.layers) == spec.text.num_layers * 3 // 4
    channels = (2 * linear.key_heads + linear.value_heads) * 128
    assert 8 * plan.bytes_per_state == len(linear.layers) * 4 * (linear.value_heads * 128 * 128 + 3 * channels)
    assert plan.num_states >= config.max_batch_size
    assert plan.cache_tokens >= 262144


def test_the_ranks_take_what_was_planned_and_issue_the_same_collectives_without_waiting(monkeypatch, folder):
    """On three shards the key heads are split 6, 5 and 5. Rank 0 makes the plans, and the last rank follows them."""
    config = gpu_config(cut_short(folder), num_shard=3, speculate=2)
    first, issued, _ = weightless_rank(monkeypatch, config, 0)
    with LiveBytes() as live:
        last, followed, _ = weightless_rank(monkeypatch, config, 2)
    gc.collect()
    assert_takes_what_was_planned(last, live.now)
    core, plans = core_over(first), []
    monkeypatch.setattr(core._executor, "submit", lambda plan: plans.append(plan) or first.launch(plan))
    add_request(core, first.spec, "a", 200, [(4, 5)], 6, **RULES[1])
    with MadeOnTheDevice(), noting_waits(waits := []):
        for _ in range(3):
            core.step()
        for plan in plans:
            last.launch(plan)
    assert waits == []
    assert len(plans[0].chunks) > 1  # it takes a snapshot
    assert plans[-1].drafts
    assert issued == followed != []


def assert_takes_what_was_planned(runner, allocated):
    limits, budget = runner.limits, runner.budget
    pages, states = (sum(t.nbytes for cache in runner.caches for t in cache[kind]) for kind in (0, 1))
    assert pages == (limits.num_pages + 1) * limits.page_size * budget.kv_bytes_per_token
    assert states == limits.num_states * budget.bytes_per_state > 0
    others = allocated - pages - states - budget.weights
    assert 0 < others <= sizes.table_bytes(runner.config, runner.spec) + 4096  # and the rotary frequencies


@pytest.mark.parametrize(
    ("model", "num_shard", "speculate"),
    [("3.5-0.8b", 1, 0), ("3.5-27b", 1, 2), ("3.5-27b", 4, 0), ("3.5-35b-a3b", 2, 0)],
)
def test_the_peak_of_a_prefill_is_within_15_percent(monkeypatch, tmp_path, model, num_shard, speculate):
    config = gpu_config(write_shallow(model, tmp_path), num_shard=num_shard, speculate=speculate)
    runner, *_ = weightless_rank(monkeypatch, config)
    step = sizes.LargestStep(0, config.max_batch_prefill_tokens, 128)
    plan = synthetic_plan([step.prefill_tokens] + [1] * (step.sequences - 1), runner.limits)
    with torch.inference_mode(), LiveBytes() as live:
        runner.forward(runner.builder.build(plan, {}))
    assert sizes.step_peaks(runner.spec, runner.slice, 0, step, 2)[1] / live.peak == pytest.approx(1, abs=0.15)
