"""The rules of the handover against a model of Serve's rollout. test_cluster.py tries them under the real one."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from deployments.cluster import handover
from deployments.cluster.handover import Member, Process, View, ingress_waits, is_stranded


def replica_waits(view, model):
    return handover.old_ingresses_take_requests(view, model) or handover.stragglers(view, model)


def process(state, model, unsent=0, reported=True):
    return Process(state, model, Member(model, unsent) if reported else None)


@pytest.mark.parametrize("seed", range(100))
def test_in_any_order_of_events_an_old_ingress_keeps_a_replica_and_the_update_ends(seed):
    rng = random.Random(seed)
    old_ingresses = [process("RUNNING", "old", rng.randrange(4)) for _ in range(rng.randint(1, 3))]
    old_replicas = [process("RUNNING", "old")] * rng.randint(1, 3)
    ingresses, replicas = ([process("STARTING", "new", reported=False)] * len(o) for o in (old_ingresses, old_replicas))

    for _ in range(1000):
        view = View(old_ingresses + ingresses, old_replicas + replicas, updating=True)
        i, r = rng.randrange(len(ingresses)), rng.randrange(len(replicas))
        event = rng.choice(["load", "start ingress", "start replica", "send"])
        if event == "load":
            replicas[r] = replicas[r]._replace(member=Member("new"))
        elif event == "start ingress" and ingresses[i].state == "STARTING" and not ingress_waits(view, "new"):
            assert any(replica.member for replica in replicas)
            ingresses[i], old_ingresses[i] = process("RUNNING", "new"), old_ingresses[i]._replace(state="STOPPING")
        elif event == "start replica" and replicas[r].state == "STARTING" and replicas[r].member:
            if not replica_waits(view, "new"):
                replicas[r] = process("RUNNING", "new")
                old_replicas.pop()
                assert all(each.state == "STOPPING" and not each.member.unsent for each in old_ingresses)
        elif event == "send":
            old_ingresses[i] = process(old_ingresses[i].state, "old", max(0, old_ingresses[i].member.unsent - 1))
    assert {each.state for each in ingresses + replicas} == {"RUNNING"}


@pytest.mark.parametrize(
    ("status", "replicas", "waits"),
    [
        ("UPDATING", [("STARTING", "v1")], False),  # the first start, when an ingress holds requests for the model
        ("HEALTHY", [], False),  # scaled to zero
        ("HEALTHY", [("RUNNING", "v1")], False),  # one more ingress, even while nothing has been reported
        ("UPDATING", [("STOPPING", "v1"), ("STARTING", "v2")], False),  # no surge, so nothing else could answer
        ("UPDATING", [("RUNNING", "v1"), ("STARTING", "v2")], True),
        ("UPSCALING", [("RUNNING", "v1"), ("STARTING", "v2")], True),
        ("DEPLOY_FAILED", [("RUNNING", "v1")], True),
    ],
)
def test_an_ingress_waits_only_where_the_old_version_can_serve(status, replicas, waits):
    listed = [{"replica_id": str(n), "state": state, "version": version} for n, (state, version) in enumerate(replicas)]
    old = {"replica_id": "old", "state": "RUNNING", "version": "v1"}
    deployments = {"Ingress": {"replicas": [old]}, "Scheduler": {"status": status, "replicas": listed}}
    assert ingress_waits(View.of(deployments, {}), "new") == waits
    old["state"] = "STOPPING"
    assert not ingress_waits(View.of(deployments, {}), "new")


def test_a_change_of_settings_alone_makes_nobody_wait():
    view = View([process("RUNNING", "same", 5)], [process("RUNNING", "same")], updating=True)
    assert not ingress_waits(view, "same")
    assert not replica_waits(view, "same")


def test_a_replica_also_waits_for_a_request_that_reached_a_stopping_ingress_late(monkeypatch):
    monkeypatch.setattr(handover, "_POLL_SECONDS", 0)
    monkeypatch.setattr(handover, "_SETTLE_SECONDS", 0.3)
    unsent = [0, 0, 1, 1, 0]

    async def look():
        ingress = process("STOPPING", "old", unsent.pop(0) if unsent else 0)
        return View([ingress], [process("RUNNING", "old")], updating=True)

    asyncio.run(handover.wait_as_replica(look, "new"))
    assert not unsent


def test_while_serve_lists_no_deployments_the_old_version_heals_and_the_new_one_still_waits():
    members = {"ingress": Member("old", 0), "replica": Member("old")}
    view = View.of({}, members)
    assert [ingress_waits(view, model) for model in ("old", "new")] == [False, True]
    view = View.of({}, members | {"loaded": Member("new")})
    assert replica_waits(view, "new")
    assert not replica_waits(view, "old")


def test_a_queue_that_shrinks_is_waited_for_and_one_slow_request_is_not(monkeypatch):
    clock, unsent = [0], [*range(30, 0, -1)]
    monkeypatch.setattr(handover, "_POLL_SECONDS", 0)
    monkeypatch.setattr(handover, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    async def look():
        clock[0] += 1
        return View([process("STOPPING", "old", unsent.pop(0) if unsent else 1)], [process("RUNNING", "old")], True)

    asyncio.run(handover.wait_as_replica(look, "new"))
    assert clock == [30 + 10]


@pytest.mark.parametrize(
    ("replicas", "stranded"),
    [
        ([], False),  # scaled to zero
        ([process("STOPPING", "mine"), process("STARTING", "other", reported=False)], False),
        ([process("RUNNING", "other"), process("STARTING", "mine")], False),
        ([process("RUNNING", "other"), process("STOPPING", "mine")], True),
    ],
)
def test_an_ingress_is_stranded_only_when_no_replica_can_turn_out_to_be_its_own(replicas, stranded):
    assert is_stranded(View([], replicas, updating=False), "mine") == stranded
