"""Whole requests through the two FlashAttention back ends. This checks our calls, and cannot check the kernels."""

import pytest

from engine.errors import SetupError
from tests.support.agreement import assert_16_bit_error_is_small, assert_batch_agrees, with_graphs
from tests.support.chats import CHATS, A, user
from tests.support.flash_stand_ins import flash_stand_ins

pytestmark = pytest.mark.parametrize("back_end", ["torch-flash", "flash-attn"])


@pytest.fixture
def start(make_engine, back_end, monkeypatch):
    def make(**config):
        engine = make_engine(attention_backend=back_end, max_batch_prefill_tokens=150, max_total_tokens=1024, **config)
        assert {engine.ranks.runners[0].kernels.back_ends[role] for role in ("decode", "prefill", "images")} == {
            back_end
        }
        return engine

    return make


@pytest.mark.parametrize(("num_shard", "graphs"), [(1, (0,)), (3, (2, 8)), (8, (1,))])
def test_float32_agrees_with_transformers(start, reference, num_shard, graphs):
    with flash_stand_ins(float32=True):
        engine = with_graphs(start(num_shard=num_shard, cuda_graphs=graphs), graphs)
        assert_batch_agrees(engine, [*CHATS.values(), user("x" * 452, A)], reference)


def test_bfloat16_under_all_of_the_librarys_conditions(start, reference):
    with flash_stand_ins():
        assert_16_bit_error_is_small(start(dtype="bfloat16", num_shard=2, cuda_graphs=(4,)), reference)


def test_a_forced_back_end_that_fails_stops_the_start(start, back_end):
    with flash_stand_ins(), pytest.raises(SetupError, match=f"{back_end} kernel for decode .*only fp16 and bf16"):
        start(dtype="float32")
