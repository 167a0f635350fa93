from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.config import EngineConfig
from engine.errors import SetupError
from engine.parallel.plan import plan_shards
from engine.planning.fit import GIB, Hardware, plan_rank
from engine.planning.sizes import largest_step
from engine.runtime import memory
from engine.runtime.start import dummy_run
from tests.support.agreement import assert_nothing_is_held, greedy
from tests.support.chats import user

TOKEN_BYTES = 28 * 2 * 2 * 128 * 2  # of the 2B in bf16: layers, key and value, KV heads, head size, bytes
IMAGE_CACHE = 16384 * 1536 * 2


@pytest.fixture
def spec_2b(spec):
    text = replace(spec.text, vocab_size=151936, hidden_size=1536, mlp_size=8960, num_layers=28, head_size=128)
    return replace(
        spec, text=text, vision=replace(spec.vision, hidden_size=1280, mlp_size=5120, num_heads=16, num_layers=32)
    )


@pytest.fixture
def cpu_cache(spec_2b):
    def tokens(host_gib, ranks_on_host=1, **config):
        config, [shard] = EngineConfig("", **config), plan_shards(spec_2b, 1)
        plan = plan_rank(config, spec_2b, Hardware(False, host_gib * GIB // ranks_on_host), shard, 0)
        return memory.cpu_cache_tokens(config, spec_2b, plan)

    return tokens


def test_the_cpu_cache_is_modest_but_holds_a_full_request(cpu_cache):
    assert cpu_cache(512) == 2 * GIB // TOKEN_BYTES
    assert cpu_cache(512, max_total_tokens=200_000) == 200_000
    assert cpu_cache(512, max_batch_total_tokens=500_000) == 500_000


def test_the_cpu_cache_allows_for_every_rank_on_the_host(cpu_cache, caplog):
    assert cpu_cache(24, ranks_on_host=2) > 32768
    assert not caplog.text
    assert cpu_cache(24, ranks_on_host=4) == 32768
    assert "--max-pixels" in caplog.text
    assert (
        cpu_cache(20, ranks_on_host=4)
        == (5 * GIB - GIB // 2 - 2 * (2_208_985_600 + 1280 * 588) - IMAGE_CACHE) // TOKEN_BYTES
    )
    assert cpu_cache(24, ranks_on_host=6) == 0


def test_a_length_that_was_asked_for_must_fit_and_a_default_one_shrinks(spec):
    with pytest.raises(SetupError, match=r"9000 tokens of KV cache.*20001"):
        EngineConfig("", max_total_tokens=20001).limits(spec, 9000)
    limits = EngineConfig("").limits(spec, 9000)
    assert (limits.max_input_tokens, limits.max_total_tokens) == (8999, 9000)


@pytest.fixture
def card(monkeypatch):
    """A 24 GiB card with 19 free, on which a step peaks 3 GiB above the weights."""
    answers = {"mem_get_info": (19 * GIB, 24 * GIB), "max_memory_reserved": 8 * GIB, "memory_reserved": 5 * GIB}
    for name in (*answers, "empty_cache", "reset_peak_memory_stats", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: answers.get(name))


def test_the_cuda_cache_is_what_the_profiled_step_leaves(card, spec_2b):
    def gib(**config):
        config, [shard] = EngineConfig("", device="cuda", **config), plan_shards(spec_2b, 1)
        plan = plan_rank(config, spec_2b, Hardware(True, 24 * GIB), shard, 0)
        return memory.cuda_cache_tokens(config, spec_2b, plan, 2, lambda: None) * TOKEN_BYTES / GIB

    assert gib() == pytest.approx(19 - 3 - 1.2 - 0.5 - (IMAGE_CACHE + 129 * 32768 * 4) / GIB, abs=0.05)
    assert gib(max_cached_image_tokens=0) - gib() == pytest.approx(IMAGE_CACHE / GIB, abs=0.001)
    assert gib() - gib(cuda_memory_fraction=0.5) == pytest.approx(12, abs=0.001)


def test_the_largest_step_runs_and_leaves_nothing(make_engine):
    engine = make_engine(max_pixels=300 * 784, max_batch_prefill_tokens=100, max_batch_size=5)
    [runner] = engine.ranks.runners
    largest = largest_step(runner.config, runner.spec)
    assert largest == (300, 100, 5)
    dummy_run(runner, largest)
    assert_nothing_is_held(engine)


class LargestNewTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not any(value.alias_info for value in op._schema.returns):
            self.bytes = max([self.bytes, *(t.nbytes for t in tree_leaves(out) if isinstance(t, torch.Tensor))])
        return out


def test_no_tensor_grows_with_queries_times_keys_or_with_batch_times_longest(make_engine):
    engine = make_engine(max_batch_prefill_tokens=256)
    chats = [user("x" * 8000), *[user("y")] * 30]
    with LargestNewTensor() as largest:
        engine.generate([engine.request(chat, greedy(12)) for chat in chats])
    keys_of_one_layer = 8100 * 2 * 16 * 4
    assert keys_of_one_layer / 2 < largest.bytes < 2 * keys_of_one_layer
