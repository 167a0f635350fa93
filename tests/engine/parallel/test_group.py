"""Both ways for CPU ranks to talk, with the ranks as threads. test_ranks.py has them as processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import reduce

import pytest
import torch
import torch.distributed as dist

from engine.parallel import shared_memory
from engine.parallel.group import Distributed, Group
from engine.parallel.shared_memory import SLOT_BYTES, SharedMemory
from tests.support.agreement import assert_agrees, greedy
from tests.support.chats import CHATS


def on_ranks(size, work):
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        return list(
            pool.map(lambda r: work(Group.connect(store, r, size, torch.device("cpu"), "127.0.0.1")), range(size))
        )


def refuse(*_):
    raise OSError


@pytest.fixture(params=[SharedMemory, Distributed])
def kind(request, monkeypatch):
    if request.param is Distributed:
        monkeypatch.setattr(shared_memory, "_attach", refuse)
    return request.param


@pytest.mark.parametrize(("size", "columns"), [(2, 5), (8, 5), (3, SLOT_BYTES // 4 + 3)])
def test_each_collective(kind, size, columns):
    parts = [torch.randint(99, (2, columns + rank % 2)).float() for rank in range(size)]
    alike = [part[:, :columns].contiguous() for part in parts]

    def work(group):
        assert isinstance(group.collectives, kind)
        with torch.inference_mode():
            total = group.all_reduce(alike[group.rank].clone())
        assert torch.equal(total, sum(alike))
        assert torch.equal(group.broadcast(alike[group.rank].clone()), alike[0])
        assert group.all_reduce(torch.empty(0, 4)).shape == (0, 4)
        assert group.minimum(9 - group.rank, total.device) == 10 - size
        return group.gather_columns(parts[group.rank], [part.shape[1] for part in parts])

    first, *others = on_ranks(size, work)
    assert torch.equal(first, torch.cat(parts, dim=1))
    assert others == [None] * (size - 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_rank_gets_the_same_bits_round_after_round(dtype):
    values = torch.randn(5, 200, 33, generator=torch.Generator().manual_seed(0)).to(dtype)  # [rank, round, column]
    sums = on_ranks(5, lambda group: torch.stack([group.all_reduce(row.clone()) for row in values[group.rank]]))
    assert all(torch.equal(total, reduce(torch.add, values)) for total in sums)


def test_one_rank_on_another_host_puts_all_on_gloo(monkeypatch):
    first, attach = threading.Lock(), shared_memory._attach
    monkeypatch.setattr(shared_memory, "_attach", lambda offer: refuse() if first.acquire(False) else attach(offer))
    assert on_ranks(3, lambda group: type(group.collectives)) == [Distributed] * 3


def test_a_lack_of_memory_puts_all_on_gloo(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert on_ranks(2, lambda group: type(group.collectives)) == [Distributed] * 2


def test_another_file_at_the_same_path_is_not_taken_for_the_memory(tmp_path):
    (tmp_path / "other").write_bytes(bytes(4096))
    with open(tmp_path / "other", "rb") as other, pytest.raises(FileNotFoundError):
        shared_memory._attach(f"qwen2vl-0 /proc/{os.getpid()}/fd/{other.fileno()}")


def test_a_rank_that_never_comes_is_an_error(monkeypatch):
    first, _ = on_ranks(2, lambda group: group)
    monkeypatch.setattr(dist, "default_pg_timeout", timedelta(0))
    with pytest.raises(TimeoutError):
        first.all_reduce(torch.ones(1))


def test_the_model_agrees_with_transformers_over_gloo(monkeypatch, make_engine, reference):
    monkeypatch.setattr(shared_memory, "_attach", refuse)
    engine = make_engine(num_shard=2)
    assert_agrees(engine.chat(CHATS["one image"], greedy()), CHATS["one image"], reference)
