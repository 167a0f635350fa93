"""Ranks in processes of their own, as several GPUs have them."""

import multiprocessing

import pytest

from engine import local
from engine.errors import SetupError
from engine.runtime.ranks import ProcessRanks
from tests.support.agreement import assert_agrees, greedy
from tests.support.chats import CHATS


@pytest.fixture(autouse=True)
def processes(monkeypatch):
    monkeypatch.setattr(local, "ThreadRanks", ProcessRanks)
    yield
    assert not multiprocessing.active_children()


def test_they_agree_with_transformers(make_engine, reference):
    engine = make_engine(num_shard=2)
    assert_agrees(engine.chat(CHATS["multi-turn"], greedy()), CHATS["multi-turn"], reference)
    engine.close()


def test_a_failed_start_gives_its_cause(make_engine):
    with pytest.raises(SetupError, match="does not fit"):
        make_engine(num_shard=2, max_total_tokens=10**12)
