"""A layer's own cache, and the vision encoder's whole copy."""

from dataclasses import replace

import pytest
import torch

from engine.config import EngineConfig
from engine.layers import cache
from engine.model.text import DecoderLayer
from engine.parallel.plan import plan_shards
from engine.planning import sizes
from engine.planning.fit import GIB, Hardware, plan_rank
from engine.runtime import runner
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.chats import CHATS, mixed_chats
from tests.support.published import write_config


def test_a_layer_with_a_state_is_planned_allocated_and_given_its_request_indices(make_engine, engine, monkeypatch):
    def with_a_state(text, shard):
        first, *others = cache.cache_specs(text, shard)
        return [first._replace(per_sequence=((3, 5),)), *others]

    def counting(layer, x, residual, layer_cache, step, rows=None, call=DecoderLayer.__call__):
        for state in layer_cache.states:
            state.index_add_(0, step.request_indices, torch.ones(len(step.request_indices), 3, 5))
        return call(layer, x, residual, layer_cache, step, rows)

    for module in (sizes, runner):
        monkeypatch.setattr(module, "cache_specs", with_a_state)
    stateful = make_engine(cuda_graphs=(0,))
    monkeypatch.setattr(DecoderLayer, "__call__", counting)
    [rank], [plain] = stateful.ranks.runners, engine.ranks.runners
    [[state], []] = [layer_cache.states for layer_cache in rank.caches]
    assert state.nbytes == rank.budget.states == plain.budget.room - rank.budget.room == 129 * 3 * 5 * 4
    stateful.generate([stateful.request(CHATS["text"], greedy(tokens)) for tokens in (3, 7)])
    assert state[:3, 0, 0].tolist() == [3, 7, 0]


@pytest.mark.parametrize(("family", "num_shard"), [("tiny", 2), ("qwen3_vl", 3)])
def test_ranks_that_take_whole_images_agree_with_transformers(make_engine, references, monkeypatch, family, num_shard):
    monkeypatch.setattr(runner, "plan_rank", lambda *args: replace(plan_rank(*args), vision_copy=1))
    engine, passes = make_engine(family, num_shard=num_shard), []
    for rank in engine.ranks.runners:
        rank.features.whole = lambda *args, whole=rank.features.whole: passes.append(len(args[0])) or whole(*args)
    assert_batch_agrees(engine, [CHATS["several images"], *mixed_chats(4)], references(family), greedy(2))
    assert len(passes) == num_shard
    assert sum(passes) == engine.scheduler.counts.image_misses


@pytest.mark.parametrize(("num_shard", "gib", "copied"), [(1, 80, False), (4, 80, True), (2, 16, False)])
def test_the_encoder_is_copied_only_where_memory_is_plentiful(tmp_path, num_shard, gib, copied):
    config = EngineConfig(write_config("7B", tmp_path), device="cuda", num_shard=num_shard)
    spec = config.read_spec()
    plan = plan_rank(config, spec, Hardware(True, gib * GIB), plan_shards(spec, num_shard)[0], 0)
    assert plan.vision_copy == pytest.approx(2 * 675e6 * copied, rel=0.01)
