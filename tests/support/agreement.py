"""Comparing answers with transformers."""

import numpy as np
import pytest

from deployments.cli.verify.reference import Reference
from engine.local import Options
from tests.support.chats import CHATS

TOLERANCE = 2e-3


def greedy(max_tokens=6, **options):
    return Options(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=True, top_logprobs=5, **options)


def gaps(completion, expected):
    """How far each reported log-probability is from `expected` [tokens, vocab]."""
    return [
        abs(logprob - float(row[token_id]))
        for output, row in zip(completion.outputs, expected, strict=True)
        for token_id, logprob in [(output.token_id, output.logprob), *output.top_logprobs]
    ]


def assert_agrees(completion, chat, reference):
    """For a greedy answer: the same prompt length, the same log-probabilities, and the likeliest tokens."""
    assert completion.prompt_tokens == reference.inputs(chat)["input_ids"].shape[1]
    expected = reference.logprobs(chat, completion.token_ids)
    assert max(gaps(completion, expected)) < TOLERANCE
    for token_id, row in zip(completion.token_ids, expected, strict=True):
        assert row[token_id] > row.max() - TOLERANCE


def assert_batch_agrees(engine, chats, reference, options=None):
    completions = engine.generate([engine.request(chat, options or greedy()) for chat in chats])
    for completion, chat in zip(completions, chats, strict=True):
        assert_agrees(completion, chat, reference)
    assert_nothing_is_held(engine)


def assert_same(ours, plain):
    def exact(completion):
        return [(output.token_id, output.text, output.finish_reason) for output in completion.outputs]

    assert exact(ours) == exact(plain)
    assert [o.logprob for o in ours.outputs] == pytest.approx([o.logprob for o in plain.outputs], abs=TOLERANCE)


def with_graphs(engine, sizes):
    """Returns the engine, once it is seen to decode as the test means it to: (0,) is eager.

    One CPU shard has graphs by default, and an engine whose graphs fail their check goes on without them.
    """
    assert engine.ranks.in_use.graph_sizes == [size for size in sizes if size]
    return engine


def kv_pages(engine):
    """Every layer's keys and values on rank 0."""
    return [pages for cache in engine.ranks.runners[0].caches for pages in cache.pages]


def assert_nothing_is_held(engine):
    """Asserts that the engine holds nothing except what its caches keep, within their limits."""
    assert engine.scheduler.pool.num_free == engine.limits.num_pages
    assert not engine.scheduler.states.num_used
    for runner in engine.ranks.runners:
        assert not len(runner.sampler)
        assert all(key in engine.scheduler.images for key in runner.features)
        assert sum(rows.untyped_storage().nbytes() for rows in runner.features.values()) <= runner.budget.image_cache


def assert_16_bit_error_is_small(engine, reference, dtype=None):
    """No further from float32 than twice transformers' own model in the same dtype."""
    runner = engine.ranks.runners[0]
    reference_16 = Reference(runner.config.model_id, dtype or runner.dtype)
    completions = engine.generate([engine.request(chat, greedy(16)) for chat in CHATS.values()])
    ours, theirs = [], []
    for chat, completion in zip(CHATS.values(), completions, strict=True):
        exact, rounded = (r.logprobs(chat, completion.token_ids) for r in (reference, reference_16))
        ours += gaps(completion, exact)
        for step, output in enumerate(completion.outputs):
            ids = [output.token_id, *dict(output.top_logprobs)]
            theirs += (exact[step, ids] - rounded[step, ids]).abs().tolist()
    assert np.mean(ours) <= 2 * np.mean(theirs)
    assert max(ours) <= 2 * max(theirs)
