"""Steps that were planned before their tokens were known, on real shards."""

import pytest

from engine.local import Options
from tests.support.agreement import assert_nothing_is_held
from tests.support.chats import CHATS


def generate_ahead(engine, requests):
    """As the server does. Returns each request's tokens, and the plans that were made ahead."""
    scheduler, answers, ahead = engine.scheduler, {request.id: [] for request in requests}, []
    for request in requests:
        engine.add(request)
    while scheduler.has_work:
        plan = scheduler.plan()
        while plan:
            following = scheduler.plan_ahead()
            for request_id, output in scheduler.finish_step(engine.ranks.step(plan)):
                answers[request_id].append(output.token_id)
            ahead += [following] if following else []
            plan = following
    assert_nothing_is_held(engine)
    return list(answers.values()), ahead


@pytest.mark.parametrize("config", [{}, {"num_shard": 3, "cuda_graphs": (4,)}], ids=["eager", "static"])
def test_answers_are_the_same_and_no_ended_sequence_is_computed(make_engine, engine, monkeypatch, config):
    eos = min(engine.spec.eos_token_ids)
    rules = {"temperature": 5, "frequency_penalty": 0.5, "logit_bias": dict.fromkeys([eos, *range(64, 74)], 100)}
    requests = [
        engine.request(chat, Options(max_tokens=6 + 6 * seed, seed=seed, **rules))
        for seed, chat in enumerate(CHATS.values())
    ]
    expected = engine.generate(requests)
    assert {completion.finish_reason for completion in expected} == {"stop", "length"}

    overlapped, rows = make_engine(**config), []
    text = overlapped.ranks.runners[-1].text
    logits = text.logits
    monkeypatch.setattr(text, "logits", lambda hidden: rows.append(len(hidden)) or logits(hidden))
    answers, ahead = generate_ahead(overlapped, requests)
    assert answers == [completion.token_ids for completion in expected]
    assert len(ahead) >= max(map(len, answers)) - 2
    assert sum(rows) == sum(map(len, answers))
