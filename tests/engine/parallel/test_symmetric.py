"""Deciding on the symmetric-memory all-reduce, with stand-ins for the cards and the kernel."""

from types import SimpleNamespace

import pytest
import torch

from engine.parallel import symmetric

TWO_RANKS = SimpleNamespace(size=lambda: 2, rank=lambda: 0)


@pytest.mark.parametrize(
    ("atomics", "other_host", "switch", "used"),
    [(1, False, "", True), (0, False, "", False), (1, True, "", False), (1, False, "0", False)],
    ids=["NVLink", "PCIe", "two hosts", "turned off"],
)
def test_it_is_used_only_between_cards_with_peer_atomics(monkeypatch, atomics, other_host, switch, used):
    def gather(places, own, group):
        places[:] = own, ("elsewhere" if other_host else own[0], 1, True)

    def attribute(value, which, source, target):
        value._obj.value = atomics if which == 3 else 1  # as numbered in cuda.h

    driver = SimpleNamespace(cuDeviceGet=lambda *args: 0, cuDeviceGetP2PAttribute=attribute)
    monkeypatch.setattr(symmetric.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(symmetric.dist, "all_gather_object", gather)
    monkeypatch.setenv("QWEN2VL_SYMMETRIC_MEMORY", switch)
    assert symmetric.are_peers(TWO_RANKS, torch.device("cuda", 0)) == used


def raises(tensor):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("kernel", "used"),
    [(lambda x: x.mul_(2), True), (lambda x: x.mul_(2 if x.dtype == torch.float32 else 3), False), (raises, False)],
    ids=["right", "wrong in bfloat16", "raises"],
)
def test_a_kernel_that_does_not_give_the_groups_sums_is_left_out(monkeypatch, caplog, kernel, used):
    monkeypatch.setattr(symmetric, "OneShotAllReduce", lambda *args: kernel)
    monkeypatch.setattr(symmetric.dist, "all_reduce", lambda tensor, group: tensor.mul_(2))
    assert symmetric.checked_all_reduce(TWO_RANKS, torch.device("cpu")) is (kernel if used else None)
    assert ("FALLBACK" in caplog.text) != used
