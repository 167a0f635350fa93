"""Resuming and giving up, against replicas that follow a script. test_lifecycle.py has real ones."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.ingress import model_status, remote_model
from deployments.ingress.errors import ApiError
from deployments.ingress.remote_model import MAX_LOSSES, MAX_RESUMES, RemoteModel
from deployments.replica.replica import OtherModel
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.transport.relay import Notice, Sender
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.types import Output, Request, Sampling

REQUEST = Request("", np.arange(3, dtype=np.int32), np.zeros((3, 3), np.int32), (), Sampling(max_tokens=20))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(remote_model, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(remote_model, "_WRITE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(remote_model, "_WAKE_SECONDS", 0.02)
    monkeypatch.setattr(model_status, "_ASK_SECONDS", 0.02)


class Unroutable:
    """As Serve's response to a call on a deployment that has failed: even cancelling it raises."""

    def cancel(self):
        raise DeploymentUnavailableError("Scheduler")

    def __await__(self):
        yield self.cancel()


def never(**_):
    return asyncio.get_running_loop().create_future()


def remote(limits=never, generate=None, **settings):
    handle = SimpleNamespace(limits=SimpleNamespace(remote=limits), generate=SimpleNamespace(remote=generate))
    return RemoteModel(handle, Settings(**settings), EngineConfig("m"))


class Replicas:
    """Each call takes the next fate: an error, "never" answer, die while "queued", or die after so many tokens."""

    def __init__(self, *fates, **settings):
        self.fates, self.requests, self.calls, self.record = list(fates), [], [], Record("/")
        self.model = remote(generate=self.call, **settings)

    def call(self, request, address, **_):
        self.requests.append(request)
        self.calls.append(asyncio.ensure_future(self.serve(request, self.fates.pop(0) if self.fates else None)))
        return self.calls[-1]

    async def serve(self, request, fate):
        if isinstance(fate, Exception):
            raise fate
        if fate == "never":
            await asyncio.Event().wait()
        self.model._deliver(request.id, Notice("r", running=False))
        if fate == "queued":
            raise RayActorError
        self.model._deliver(request.id, Notice("r", running=True))
        outputs = [Output(n, "", None, (), "length" if n == 19 else None) for n in range(len(request.output_ids), 20)]
        for n, output in enumerate(outputs[:-1][:fate]):
            self.model._deliver(request.id, output)
            for earlier in self.requests[:-1]:  # a replica that only seemed lost
                self.model._deliver(earlier.id, output._replace(token_id=-1))
            if n % 2:
                await asyncio.sleep(0)
        if fate is not None:
            raise RayActorError
        return outputs

    def answer(self, stream=True):
        async def read():
            await self.model.listen("127.0.0.1")
            batches = self.model.generate(replace(REQUEST, id=self.record.id), stream, self.record)
            return [output.token_id async for batch in batches for output in batch]

        return asyncio.run(read())


def raised_there(error):
    return RayTaskError("generate", "", error)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fates", [(), (0,), (5,), (19,), (3, 4), (0, 0, 1, "queued", 2), ("queued",) * MAX_RESUMES])
def test_no_token_is_repeated_or_missing(fates, stream):
    replicas = Replicas(*fates)
    assert replicas.answer(stream) == list(range(20))
    assert (replicas.record.resumes, replicas.record.output_tokens) == (len(fates), 20)
    assert len(replicas.requests[-1].output_ids) == sum(fate for fate in fates if fate != "queued")


def test_a_request_fails_once_a_replica_dies_with_nothing_else_running():
    replicas = Replicas(4, 0, 0)
    with pytest.raises(ApiError, match="3 replicas") as raised:
        replicas.answer()
    assert (raised.value.status, raised.value.headers()) == (500, {"X-Should-Retry": "false"})
    assert [request.alone for request in replicas.requests] == [False, False, True]


def test_losses_are_bounded_even_without_proof():
    replicas = Replicas(*[1] * 15)
    with pytest.raises(ApiError, match=f"{MAX_LOSSES} times"):
        replicas.answer()
    assert len(replicas.requests) == MAX_LOSSES


def test_losses_while_queued_are_bounded_too_but_bring_no_suspicion():
    replicas = Replicas(*["queued"] * 99)
    with pytest.raises(ApiError, match=f"{MAX_RESUMES + 1} times") as raised:
        replicas.answer()
    assert (raised.value.status, raised.value.headers()["X-Should-Retry"]) == (503, "false")
    assert [request.alone for request in replicas.requests] == [False] * (MAX_RESUMES + 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [None, 0, 2])
def test_cutting_ends_an_answer_at_any_stage_and_cancels_its_call(monkeypatch, stream, tokens):
    monkeypatch.setattr(remote_model, "_WAKE_SECONDS", 60)

    async def scenario():
        call = never()
        model = remote(generate=lambda *_, **__: call)
        await model.listen("127.0.0.1")

        async def read():
            return [batch async for batch in model.generate(REQUEST, stream, Record("/"))]

        reading = asyncio.create_task(read())
        await asyncio.sleep(0)
        for event in [] if tokens is None else [Notice("r", running=True), *[Output(1, "", None, (), None)] * tokens]:
            model._deliver(REQUEST.id, event)
        await asyncio.sleep(0.01)
        model.cut()
        with pytest.raises(ApiError, match="--graceful-termination-timeout"):
            await asyncio.wait_for(reading, 10)
        assert call.cancelled()

    asyncio.run(scenario())


def test_limits_are_waited_for_only_at_first_and_after_a_loss(monkeypatch):
    monkeypatch.setattr(model_status, "_FRESH_SECONDS", 0)
    answers = iter(["first", "second", "third"])
    replicas = Replicas(3, limits=lambda **_: asyncio.sleep(0, next(answers)))

    async def twice():
        limits = await replicas.model.limits()
        await asyncio.sleep(0.01)
        return limits, await replicas.model.limits()

    assert asyncio.run(twice()) == ("first", "first")
    replicas.answer()
    assert asyncio.run(twice()) == ("second", "second")
    monkeypatch.setattr(model_status, "_REFRESH_SECONDS", 0)
    assert asyncio.run(twice()) == ("second", "third")


def test_a_replica_of_another_model_is_no_loss():
    replicas = Replicas(*[raised_there(OtherModel())] * (MAX_RESUMES + 1))
    assert replicas.answer() == list(range(20))
    assert replicas.record.resumes == 0


def test_replicas_of_another_model_are_tried_only_as_long_as_a_request_would_wait():
    with pytest.raises(ApiError, match="--replica-wait-timeout"):
        Replicas(*[raised_there(OtherModel())] * 20_000, replica_wait_timeout=0.05).answer()


def test_a_refusal_is_not_tried_again():
    with pytest.raises(RequestError, match="too long"):
        Replicas(raised_there(RequestError("too long"))).answer()


@pytest.mark.parametrize("fates", [("never",), (3, "never")])
def test_the_wait_for_a_replica_is_bounded(fates):
    replicas = Replicas(*fates, replica_wait_timeout=0.2)
    with pytest.raises(ApiError, match="--replica-wait-timeout"):
        replicas.answer()
    assert replicas.calls[-1].cancelled()


def test_a_waiting_request_learns_that_no_replica_will_come():
    with pytest.raises(ApiError, match="failed to start"):
        Replicas(3, "never", limits=lambda **_: Unroutable()).answer()


def test_progress_wipes_out_earlier_losses(monkeypatch):
    monkeypatch.setattr(remote_model, "FORGIVING_TOKENS", 2)
    assert Replicas(*[1, 2] * 6).answer() == list(range(20))


def test_one_frozen_replica_does_not_fail_a_probe():
    async def scenario():
        calls = [never(), never()]
        calls[1].set_result("limits")
        frozen = calls[0]
        assert await remote(limits=lambda **_: calls.pop(0)).probe() == "limits"
        await asyncio.sleep(0)
        assert frozen.cancelled()

    asyncio.run(scenario())


def test_tokens_that_keep_coming_answer_a_probe_that_is_stuck_in_line(monkeypatch):
    monkeypatch.setattr(model_status, "_ASK_SECONDS", 60)
    monkeypatch.setattr(model_status, "_IN_FLIGHT_SECONDS", 0.01)

    async def scenario():
        model = remote()
        probing = asyncio.create_task(model.probe())
        while not probing.done():
            model._deliver("any", Output(1, "", None, (), None))
            await asyncio.sleep(0.01)
        return probing.exception()

    assert asyncio.run(scenario()) is None


def test_a_sleeping_model_is_healthy_until_it_has_failed_to_wake():
    async def scenario():
        model = remote(limits=lambda **_: Unroutable(), min_replicas=0)
        assert await model.probe() is None
        for ask in (model.limits, model.probe):
            with pytest.raises(ApiError, match="failed to start"):
                await ask()

    asyncio.run(scenario())


async def read_an_answer(model):
    return [batch async for batch in model.generate(REQUEST, True, Record("/"))]


@pytest.mark.parametrize("ask", [RemoteModel.limits, RemoteModel.probe, read_an_answer], ids=lambda ask: ask.__name__)
def test_a_disconnect_at_the_moment_that_the_model_answers_is_not_lost(ask):
    """Python 3.11's `wait_for` loses a cancellation, but only in the turn of the loop in which its result is ready."""

    async def cancelled_in_time(turns):
        answer, called = asyncio.get_running_loop().create_future(), asyncio.Event()

        def call(*_, **__):
            called.set()
            return answer

        model = remote(limits=call, generate=call)
        await model.listen("127.0.0.1")
        asking = asyncio.create_task(ask(model))
        await called.wait()
        answer.set_result([Output(1, "", None, (), "stop")])  # it serves as limits too, which are only passed on
        for _ in range(turns):
            await asyncio.sleep(0)
        if not asking.cancel():
            assert asking.result()
            return False
        await asyncio.wait([asking])
        assert asking.cancelled(), f"A disconnect {turns} turns after the answer was lost."
        return True

    in_time = [asyncio.run(cancelled_in_time(turns)) for turns in range(12)]
    assert set(in_time) == {True, False}  # so every turn from the answer to its delivery was tried


def test_a_replica_that_missed_a_cancel_is_told_to_drop_that_request_and_no_other():
    async def scenario():
        addresses, unwanted = asyncio.Queue(), asyncio.Queue()
        model = remote(generate=lambda request, address, **_: addresses.put_nowait(address) or never())
        await model.listen("127.0.0.1")
        readers = {
            name: asyncio.ensure_future(anext(model.generate(replace(REQUEST, id=name), False, Record("/"))))
            for name in ("stays", "leaves")
        }
        address, sender = await addresses.get(), Sender(lambda _: None, unwanted.put_nowait)
        await sender.connect(address)
        readers["leaves"].cancel()
        await asyncio.wait([readers["leaves"]])
        sender.send((address, name, Notice("r", running=True)) for name in readers)
        return await asyncio.wait_for(unwanted.get(), 30)

    assert asyncio.run(scenario()) == "leaves"


def test_a_request_that_an_update_has_stranded_is_told_to_come_again():
    model = remote()
    model.status.stranded = True
    with pytest.raises(ApiError, match="Send it again") as refusal:
        asyncio.run(model.limits())
    assert (refusal.value.status, refusal.value.retry) == (503, True)
