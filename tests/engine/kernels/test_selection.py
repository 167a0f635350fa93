"""Choosing kernels as on a GPU, with the libraries' stand-ins and Triton's interpreter."""

import threading

import pytest
import torch

from engine.kernels import select
from engine.kernels.dtypes import select_dtype
from engine.kernels.flash import builtin
from engine.kernels.select import CANDIDATES, PLAIN, usable_back_ends
from engine.kernels.self_check import TRIALS, Inputs, Mismatch, Shapes, check_kernel
from engine.kernels.torch import attention
from tests.support.agreement import assert_batch_agrees
from tests.support.chats import CHATS
from tests.support.flash_stand_ins import flash_stand_ins

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHAPES = Shapes(64, 128, 6, 2, 16, 2, 16, 256)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected_dtype", "expected"),
    [
        ((9, 0), "auto", torch.bfloat16, {"flash-attn", "torch-flash", "triton", "torch"}),
        ((7, 5), "auto", torch.float16, {"triton", "torch"}),
        ((8, 9), "float32", torch.float32, {"triton", "torch"}),
    ],
)
def test_what_a_card_can_use(monkeypatch, capability, dtype, expected_dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(select, "find_spec", lambda name: True)
    monkeypatch.setattr(select, "_has_flash_attn_2", lambda: True)
    assert select_dtype(dtype, CUDA) == expected_dtype
    assert usable_back_ends(CUDA, expected_dtype) == expected
    assert ("triton" in usable_back_ends(CUDA, expected_dtype, "prefill")) == (capability >= (8, 0))


@pytest.mark.parametrize(
    ("name", "version", "usable"), [("flash_attn", "2.8.3", True), ("flash_attn_4", "4.0.0b5", False)]
)
def test_flash_attn_4_is_not_taken_for_version_2(monkeypatch, tmp_path, name, version, usable):
    (tmp_path / "flash_attn").mkdir()
    (record := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert ("flash-attn" in usable_back_ends(CUDA, torch.bfloat16)) == usable


@pytest.fixture
def as_on_a_gpu(monkeypatch, make_engine):
    monkeypatch.setattr(select, "usable_back_ends", lambda *args: {"flash-attn", "torch-flash", PLAIN})
    with flash_stand_ins(float32=True):
        yield lambda **config: make_engine(max_total_tokens=1024, **config)


def decode_kernels(engine):
    return [runner.kernels.back_ends["decode"] for runner in engine.ranks.runners]


def test_the_best_kernel_is_chosen_and_named(as_on_a_gpu, caplog):
    with caplog.at_level("INFO"):
        assert decode_kernels(engine := as_on_a_gpu()) == ["flash-attn"]
    assert engine.limits.page_size == 256
    assert "Kernels: flash-attn for decode, prefill, images; torch for add_rms_norm" in caplog.text
    assert "FALLBACK" not in caplog.text


def test_a_package_that_does_not_import_is_passed_over_loudly(as_on_a_gpu, caplog):
    import flash_attn

    del flash_attn.flash_attn_with_kvcache
    assert decode_kernels(as_on_a_gpu()) == ["torch-flash"]
    assert "FALLBACK: The flash-attn kernel for decode failed its check: ImportError" in caplog.text


def test_a_wrong_result_on_one_rank_makes_all_ranks_fall_back(as_on_a_gpu, monkeypatch, caplog, reference):
    monkeypatch.setattr(select, "usable_back_ends", lambda *args: {"torch-flash", PLAIN})
    paged, unlucky = builtin.paged, {}

    def wrong_on_one_thread(layout):
        wrong = unlucky.setdefault("thread", threading.get_ident()) == threading.get_ident()
        return lambda *args: paged(layout)(*args) * (1.01 if wrong else 1)

    monkeypatch.setattr(builtin, "paged", wrong_on_one_thread)
    engine = as_on_a_gpu(num_shard=3)
    assert decode_kernels(engine) == [PLAIN] * 3
    assert engine.ranks.in_use.fell_back
    assert caplog.text.count("kernel for decode failed its check: Mismatch") == 1
    assert caplog.text.count("kernel for decode failed its check: it failed on another shard") == 2
    assert_batch_agrees(engine, [CHATS["one image"]], reference)


def changed_layout(**changes):
    return lambda layout: attention.paged(
        type(layout)(**vars(layout) | {name: change(getattr(layout, name)) for name, change in changes.items()})
    )


@pytest.mark.parametrize(
    ("role", "kernel"),
    [
        ("decode", changed_layout(page_table=lambda table: table.flip(1))),
        ("decode", changed_layout(kv_lengths=lambda lengths: lengths.clamp(max=512))),
        ("prefill", changed_layout(kv_lengths=lambda lengths: lengths + 1)),
        ("images", lambda lengths, device: attention.images([sum(lengths)], device)),
        (
            "add_rms_norm",
            lambda x, residual, weight, eps: select.load_kernel("add_rms_norm", PLAIN)(residual, x, weight, eps),
        ),
        (
            "rope_and_cache",
            lambda *args: select.load_kernel("rope_and_cache", PLAIN)(*args[:5], args[5].roll(1), args[6]),
        ),
        ("silu_mul", lambda x: select.load_kernel("silu_mul", PLAIN)(x.flip(1))),
        ("rope_and_cache", lambda *args: select.load_kernel("rope_and_cache", PLAIN)(*args[:6], None)),
        (
            "sample",
            lambda logits, rows: select.load_kernel("sample", PLAIN)(logits, rows[::-1]),
        ),
        ("silu_mul", lambda x: x[:, : x.shape[1] // 2] * torch.nan),
    ],
)
def test_the_self_check_notices_a_planted_fault_even_in_bfloat16(role, kernel):
    plain = select.load_kernel(role, PLAIN)
    check_kernel(role, plain, plain, SHAPES, CPU, torch.bfloat16)
    with pytest.raises(Mismatch):
        check_kernel(role, kernel, plain, SHAPES, CPU, torch.bfloat16)


def test_every_role_has_a_trial_and_a_plain_kernel():
    assert set(TRIALS) == set(CANDIDATES)
    assert all(list(candidates)[-1] == PLAIN for candidates in CANDIDATES.values())


def test_the_plain_prefill_of_a_gpu_equals_that_of_a_cpu():
    make = Inputs(torch.float32, CPU, torch.float32)
    q, (k, v) = make.values(1, 6, 5, 16), make.values(2, 1, 2, 12, 16)
    torch.testing.assert_close(attention.causal_by_bias(q, k, v), attention._causal_on_cpu(q, k, v))
