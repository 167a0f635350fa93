"""A model with recurrent layers gives transformers' answer, however its state is cut, shared, lost or rebuilt."""

import json
from dataclasses import replace

import pytest
import torch

from engine.config import EngineConfig
from engine.errors import SetupError
from engine.local import Options
from engine.planning.fit import GIB, Hardware, fits, fullest_rank
from tests.support.agreement import assert_agrees, assert_batch_agrees, assert_nothing_is_held, greedy
from tests.support.chats import CHATS, SAME_SIZE_AS_A, A, B, mixed_chats, user
from tests.support.checkpoints import rewritten

SYSTEM = [{"role": "system", "content": "Answer in one short sentence, and be kind."}]


@pytest.fixture(scope="module")
def reference(references):
    return references("qwen3_5")


@pytest.fixture(scope="module")
def start(make_engine):
    def start(**config):
        """The pool is full of NaN, so reading a slot that was never written shows."""
        engine = make_engine("qwen3_5", **config)
        with torch.inference_mode():
            for pool in (pool for rank in engine.ranks.runners for cache in rank.caches for pool in cache.states):
                pool.fill_(torch.nan)
        return engine

    return start


@pytest.mark.parametrize(("num_shard", "budget"), [(1, 1), (1, 2), (2, 3), (3, 64), (4, 65), (6, 4096)])
def test_any_shard_count_and_chunk_size(start, reference, num_shard, budget):
    engine = start(num_shard=num_shard, max_batch_prefill_tokens=budget)
    assert sum(not rank.slice.linear_heads for rank in engine.ranks.runners) == max(0, num_shard - 3)
    assert_batch_agrees(engine, [CHATS["one image"], CHATS["text"]], reference, greedy(4))


@pytest.mark.parametrize("back_end", ["auto", "torch"])
def test_prompts_of_a_few_dozen_tokens_hit_where_chats_part(start, reference, back_end):
    engine, first = start(attention_backend=back_end), [*SYSTEM, *user(A, "What is in it? Look closely, please.", B)]
    request = engine.request(first)
    turns = (request.token_ids == engine.tokenizer.backend.token_to_id("<|im_start|>")).nonzero()[0]
    assert_batch_agrees(engine, [first], reference, greedy(2))
    cases = [
        ([*SYSTEM, *user("No picture.")], turns[1]),
        ([*SYSTEM, *user(A, "Another question.")], request.spans[0].end),
        ([*first[:-1], *user(*first[-1]["content"], "And more.")], request.spans[1].end),
        ([*first, {"role": "assistant", "content": "A cat."}, *user("Sure?")], turns[2]),
        ([*SYSTEM, *user(SAME_SIZE_AS_A, "What is in it? Look closely, please.", B)], turns[1]),
    ]
    for chat, parting in cases:
        completion = engine.chat(chat, greedy(3))
        assert_agrees(completion, chat, reference)
        assert completion.cached_tokens == parting // 16 * 16 > 0


def test_choices_that_arrive_together_share_one_snapshot(start, reference):
    engine, chat = start(), CHATS["multi-turn"]
    completions = engine.generate([engine.request(chat, greedy(3)) for _ in range(3)])
    for completion in completions:
        assert_agrees(completion, chat, reference)
    assert [completion.prompt_tokens - completion.cached_tokens < 32 for completion in completions] == [0, 1, 1]


@pytest.mark.parametrize("config", [{"max_batch_total_tokens": 384}, {"max_recurrent_states": 1}])
def test_under_preemption_or_with_one_state(start, reference, config):
    engine = start(max_total_tokens=384, max_batch_prefill_tokens=50, **config)
    chats = [user("Count to ten." * n) for n in (1, 2, 3, 3)] + mixed_chats(2)
    assert_batch_agrees(engine, chats, reference, greedy(40))
    assert bool(engine.scheduler.preemptions) == (engine.limits.max_batch_size > 1)


def test_a_cancellation_at_any_step_leaves_nothing_stale(start, reference):
    engine = start(max_batch_prefill_tokens=40, max_recurrent_states=4)
    for steps in range(1, 7):
        chat = [*SYSTEM, *user(f"{steps}", A, "What is this?")]
        engine.add(request := engine.request(chat, greedy(20)))
        for _ in range(steps):
            engine.step(plan_ahead=True)
        engine.core.cancel(request.id)
        assert_batch_agrees(engine, [chat], reference, greedy(2))


def test_another_replica_resumes_from_any_token(start):
    first, second = start(), start(num_shard=2, max_batch_prefill_tokens=70)
    request = first.request(CHATS["one image"], Options(max_tokens=20, temperature=1.5, seed=3, ignore_eos=True))
    [whole] = first.generate([request])
    resumed = [replace(request, id=str(n), output_ids=tuple(whole.token_ids[:n])) for n in range(20)]
    assert [rest.token_ids for rest in second.generate(resumed)] == [whole.token_ids[n:] for n in range(20)]
    assert_nothing_is_held(second)


@pytest.mark.parametrize("num_shard", [1, 4])
def test_the_states_take_what_was_planned(start, num_shard):
    engine = start(num_shard=num_shard, max_batch_size=4)
    for rank in engine.ranks.runners:
        assert sum(pool.nbytes for cache in rank.caches for pool in cache.states) == rank.budget.states
    assert (engine.limits.num_states, engine.limits.max_batch_size) == (36, 4)


def test_a_small_card_runs_fewer_requests_at_once_and_still_starts(standin, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "vocab_size": 248320}
    text = sizes | {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 262144}
    config = EngineConfig(str(rewritten(standin("qwen3_5"), tmp_path / "9b", {}, text_config=text)), device="cuda")
    spec, small, large = config.read_spec(), Hardware(True, 24 * GIB), Hardware(True, 80 * GIB)
    tight, roomy = (fullest_rank(config, spec, card) for card in (small, large))
    assert tight.bytes_per_state == 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert fits(config, spec, small)
    assert 4 < config.batch_size_with(tight.num_states) < tight.num_states < 128
    assert (roomy.num_states, config.batch_size_with(roomy.num_states)) == (256, 128)
    long = fullest_rank(replace(config, max_total_tokens=tight.cache_tokens * 3 // 2), spec, small)
    assert 0 <= long.cache_tokens - tight.cache_tokens * 3 // 2 < 2000  # states take all that the context leaves
    assert not fits(replace(config, max_recurrent_states=256), spec, small)


@pytest.mark.parametrize(
    ("top", "text", "message"),
    [
        ({"model_type": "qwen4_exp"}, {}, "'qwen4_exp'. That is Qwen4"),
        ({"model_type": "qwen4_moe"}, {}, "'qwen4_moe'. That is Qwen4"),
        ({}, {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({}, {"layer_types": ["linear_attention", "full_attention"]}, "each of its 4 layers"),
        ({}, {"linear_num_value_heads": 4}, "multiple of its linear_num_key_heads"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(standin, tmp_path, top, text, message):
    config = json.loads((standin("qwen3_5") / "config.json").read_text())
    folder = rewritten(standin("qwen3_5"), tmp_path / "model", {}, text_config=config["text_config"] | text, **top)
    with pytest.raises(SetupError, match=message):
        EngineConfig(str(folder)).read_spec()
