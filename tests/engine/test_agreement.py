"""The engine gives transformers' answers, however the work is split."""

from dataclasses import replace

import pytest
import torch

from deployments.cli.verify.reference import Reference
from engine.local import Completion, Engine, EngineConfig, Options
from scripts.models.standin import SHAPES, byte_tokenizer, random_weights, write_checkpoint
from tests.support.agreement import (
    TOLERANCE,
    assert_16_bit_error_is_small,
    assert_agrees,
    assert_batch_agrees,
    assert_nothing_is_held,
    gaps,
    greedy,
    kv_pages,
    with_graphs,
)
from tests.support.chats import CHATS, SAME_SIZE_AS_A, A, B, mixed_chats, png, user

SHARD_COUNTS = [1, 2, 3, 4, 8]


@pytest.mark.parametrize("graphs", [(0,), (1, 2, 4)], ids=["eager", "static"])
@pytest.mark.parametrize("num_shard", SHARD_COUNTS)
@pytest.mark.parametrize("name", ["tiny", "tiny7"])
def test_each_kind_of_chat_alone(make_engine, references, name, num_shard, graphs):
    engine = with_graphs(make_engine(name, num_shard=num_shard, cuda_graphs=graphs), graphs)
    for chat in CHATS.values():
        assert_batch_agrees(engine, [chat], references(name))


@pytest.mark.parametrize("num_shard", SHARD_COUNTS)
def test_among_32_mixed_requests(make_engine, reference, num_shard):
    engine = make_engine(num_shard=num_shard, max_batch_prefill_tokens=300, cuda_graphs=(2, 8, 16))
    chats = [*CHATS.values(), *mixed_chats(28, seed=num_shard)]
    requests = [engine.request(chat, greedy(2 + i % 11)) for i, chat in enumerate(chats)]
    for completion, chat in zip(engine.generate(requests), chats, strict=True):
        assert_agrees(completion, chat, reference)
    assert_nothing_is_held(engine)


@pytest.mark.parametrize(
    ("chunk", "num_shard"), [(1, 1), (2, 1), (7, 1), (16, 1), (17, 2), (23, 3), (24, 4), (61, 8), (64, 1)]
)
def test_any_chunk_size(make_engine, reference, chunk, num_shard):
    engine = make_engine(num_shard=num_shard, max_batch_prefill_tokens=chunk, cuda_graphs=(1, 4))
    assert_batch_agrees(engine, list(CHATS.values()), reference)


@pytest.mark.parametrize("num_shard", SHARD_COUNTS)
def test_after_preemption(make_engine, reference, num_shard):
    engine = make_engine(num_shard=num_shard, max_batch_total_tokens=288, max_batch_prefill_tokens=50, cuda_graphs=(2,))
    assert_batch_agrees(engine, [user(A), user(B, "?"), user(SAME_SIZE_AS_A)], reference, greedy(40))
    assert engine.scheduler.preemptions > 0


def test_images_are_neither_dropped_nor_doubled_across_requests(engine, reference):
    assert_batch_agrees(engine, [user(A), user(A, A), user(A, B), user(A, B, A), user(SAME_SIZE_AS_A)], reference)


def test_an_image_larger_than_the_step_budget(make_engine, reference):
    engine = make_engine(max_batch_prefill_tokens=32)
    assert_batch_agrees(engine, [user(B, png(560, 420), A)], reference)


def test_an_image_joins_a_batch_that_is_decoding(engine, reference):
    chats = [CHATS["text"], CHATS["several images"]]
    first, second = (engine.request(chat, greedy(8)) for chat in chats)
    outputs = {first.id: [], second.id: []}
    engine.add(first)
    while engine.scheduler.has_work:
        for request_id, output in engine.step().items():
            outputs[request_id].append(output)
        if len(outputs[first.id]) == 3:
            engine.add(second)
    for request, chat in zip((first, second), chats, strict=True):
        assert_agrees(Completion(len(request.token_ids), outputs[request.id]), chat, reference)


def test_cancelling_inside_an_image_frees_everything(make_engine):
    engine = make_engine(num_shard=2, max_batch_prefill_tokens=70, max_cached_image_tokens=0)
    request = engine.request(user(png(280, 280)), greedy())
    engine.add(request)
    engine.step()
    assert all(runner.features for runner in engine.ranks.runners)
    engine.scheduler.cancel(request.id)
    assert engine.step() == {}
    assert not engine.scheduler.has_work
    assert_nothing_is_held(engine)


def test_unwritten_cache_memory_is_never_read(make_engine, reference):
    engine = make_engine(max_batch_total_tokens=2048, cuda_graphs=(8,))
    with torch.inference_mode():
        for pages in kv_pages(engine):
            pages.fill_(torch.nan)
    assert_batch_agrees(engine, list(CHATS.values()), reference)


def test_a_head_size_of_80_and_a_full_size_rope(tmp_path):
    """The published vision heads are 80 wide, and the published text heads 128 with sections 16, 24, 24."""
    shape = replace(
        SHAPES["tiny"], hidden=256, heads=2, kv_heads=1, mrope=[16, 24, 24], theta=1e6, v_dim=160, v_heads=2
    )
    write_checkpoint(tmp_path, shape, random_weights(shape, 0), byte_tokenizer())
    engine = Engine(EngineConfig(str(tmp_path), dtype="float32", num_shard=2))
    assert_batch_agrees(engine, list(CHATS.values()), Reference(tmp_path))


@pytest.mark.parametrize("axis", range(3))
def test_the_comparison_notices_a_wrong_position(engine, reference, axis):
    chat = CHATS["one image"]
    request = engine.request(chat, greedy())
    request.positions[request.spans[0].start : request.spans[0].end, axis] += 1
    [completion] = engine.generate([request])
    assert max(gaps(completion, reference.logprobs(chat, completion.token_ids))) > 10 * TOLERANCE


@pytest.mark.parametrize("num_shard", [1, 2, 8])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_within_twice_the_error_of_transformers(make_engine, reference, dtype, num_shard):
    engine = make_engine(dtype=dtype, num_shard=num_shard, max_batch_prefill_tokens=64)
    assert_16_bit_error_is_small(engine, reference)


def test_text_and_stopping_at_the_end_of_the_answer(engine, reference):
    chat = CHATS["one image"]
    [expected] = reference.generate(chat, max_tokens=40)
    completion = engine.chat(chat, Options(max_tokens=40))
    assert completion.token_ids == expected
    assert completion.text == reference.tokenizer.decode(expected, skip_special_tokens=True)

    eos = reference.tokenizer.eos_token_id
    ended = engine.chat(chat, Options(max_tokens=5, logit_bias={eos: 100}))
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([eos], "", "stop")
    ignored = engine.chat(chat, Options(max_tokens=5, logit_bias={eos: 100}, ignore_eos=True))
    assert (ignored.token_ids, ignored.finish_reason) == ([eos] * 5, "length")
