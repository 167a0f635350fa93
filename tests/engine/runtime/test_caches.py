"""The vision encoder's whole copy."""

from dataclasses import replace

import pytest

from engine.config import EngineConfig
from engine.parallel.plan import plan_shards
from engine.planning.fit import GIB, Hardware, plan_rank
from engine.runtime import runner
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.chats import CHATS, mixed_chats
from tests.support.published import write_config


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
