"""The step loop on real shards: steps are planned before the last one's tokens are known, and that changes nothing."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from engine import core
from engine.core import EngineCore
from engine.local import Options
from engine.prompt.grammar.rules import compile_rules, regex_rule
from tests.support.agreement import assert_nothing_is_held, with_graphs
from tests.support.chats import CHATS
from tests.support.pretend_shards import NoText, PretendShards, answer, make_request
from tests.support.scheduling import make_scheduler


@pytest.fixture(scope="module")
def requests(engine):
    eos = min(engine.spec.eos_token_ids)
    rules = {"temperature": 5, "frequency_penalty": 0.5, "logit_bias": dict.fromkeys([eos, *range(64, 74)], 100)}
    options = [Options(max_tokens=6 + 6 * seed, seed=seed, **rules) for seed in range(len(CHATS))]
    options[1] = Options(
        max_tokens=20, temperature=1, seed=1, grammar=compile_rules(f"start: {regex_rule('[a-f]{4}-[0-9]{5}')}", "x")
    )
    return list(map(engine.request, CHATS.values(), options))


@pytest.fixture(scope="module")
def one_step_at_a_time(make_engine, requests):
    engine = with_graphs(make_engine(cuda_graphs=(0,)), (0,))
    engine.scheduler.plan_ahead = lambda: None
    completions = engine.generate(requests)
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    return [completion.token_ids for completion in completions]


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["tokens at hand", "tokens left on the device"])
@pytest.mark.parametrize(
    "config",
    [{"cuda_graphs": (0,)}, {"cuda_graphs": (1, 2, 4)}, {"num_shard": 3, "cuda_graphs": (4,)}],
    ids=["eager", "recorded", "static"],
)
def test_planning_ahead_changes_no_answer(make_engine, monkeypatch, requests, one_step_at_a_time, config, as_on_a_gpu):
    engine, rows = with_graphs(make_engine(max_batch_prefill_tokens=50, **config), config["cuda_graphs"]), []
    for runner in engine.ranks.runners:
        runner.synchronous = not as_on_a_gpu
    text = engine.ranks.runners[-1].text
    monkeypatch.setattr(text, "logits", lambda hidden, logits=text.logits: rows.append(len(hidden)) or logits(hidden))
    for request in requests:
        engine.add(request)
    steps = [engine.core.step() for _ in iter(lambda: engine.core.has_work, False)]

    answers = [[o.token_id for step in steps for name, o in step.outputs if name == request.id] for request in requests]
    assert answers == one_step_at_a_time
    assert any(step.plan.num_pending and step.plan.encode_images for step in steps)
    assert all(step.plan.num_pending for step in steps if step.plan.only_decodes)
    # A GPU learns of an end token a step late, and so computes one row more for that sequence.
    assert (sum(rows) > sum(map(len, answers))) == as_on_a_gpu
    assert_nothing_is_held(engine)


def test_a_step_in_flight_gives_nothing_to_a_new_request_of_the_same_id(engine, requests, one_step_at_a_time):
    first = requests[-1]
    engine.add(replace(requests[0], id=first.id))
    engine.step(plan_ahead=True)
    engine.scheduler.cancel(first.id)
    assert engine.generate([first])[0].token_ids == one_step_at_a_time[-1]


class HeldShards:
    """An executor whose steps end only when the test says so."""

    def __init__(self, limits):
        self.shards, self.unfinished = PretendShards(limits), []

    def submit(self, plan):
        self.unfinished.append((plan, asyncio.get_running_loop().create_future()))
        return self.unfinished[-1][1]

    def finish(self):
        plan, result = self.unfinished.pop(0)
        result.set_result(self.shards.step(plan))


def test_a_server_holds_the_next_decode_step_back_until_it_is_due_or_a_request_comes(monkeypatch):
    clock, scheduler, tokens = SimpleNamespace(now=0.0), make_scheduler(), {"a": [], "b": []}
    monkeypatch.setattr(core, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    held = HeldShards(scheduler.limits)
    loop = EngineCore(scheduler, held)

    async def serve():
        async for step in loop.steps():
            for name, output in step.outputs:
                tokens[name].append(output.token_id)

    async def after(action):
        action()
        for _ in range(10):
            await asyncio.sleep(0)
        return len(held.unfinished)

    def add(name):
        held.shards.requests[name] = make_request(name, [3], max_tokens=9)
        loop.add(held.shards.requests[name], NoText())

    def finish_after_a_minute():
        clock.now += 60
        held.finish()

    async def scenario():
        serving = asyncio.create_task(serve())
        assert await after(lambda: add("a")) == 2  # its prompt, and a step behind that
        assert await after(finish_after_a_minute) == 2  # no decode step has been timed yet
        assert await after(finish_after_a_minute) == 1
        assert await after(lambda: add("b")) == 2
        assert (held.unfinished[1][0].num_pending, len(held.unfinished[1][0].admitted)) == (1, 1)
        while await after(finish_after_a_minute):
            pass
        serving.cancel()

    asyncio.run(scenario())
    assert tokens == {name: answer(request.sampling) for name, request in held.shards.requests.items()}
    assert not loop.has_work
