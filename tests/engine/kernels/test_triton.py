"""The Triton kernels without a card: run in the interpreter, and compiled ahead of time."""

import json
import os
import subprocess
import sys
from typing import get_args

import pytest
import torch

from engine.checkpoint.codes import CodeKind
from engine.kernels import plain_attention, precision, select
from engine.kernels.select import CANDIDATES, PLAIN, find_problem
from engine.kernels.self_check import Inputs, Shapes, attention_trial
from tests.support.agreement import assert_batch_agrees, greedy
from tests.support.chats import B, user
from tests.support.packed import GROUPS, assert_packed_product_is_right

pytest.importorskip("triton")
from engine.kernels import triton_attention

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, scripts/gpu-check runs them for real")
CPU = torch.device("cpu")
ROLES = [role for role, candidates in CANDIDATES.items() if "triton" in candidates]
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227}  # the most for one block, by the CUDA programming guide


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """The interpreter runs programs one after another."""
    monkeypatch.setattr(triton_attention, "_BUSY_PROGRAMS", 12)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [Shapes(3584, 2368, 7, 1, 128, 0, 0, 256), Shapes(200, 0, 4, 2, 24, 0, 0, 256), Shapes(64, 76, 1, 1, 8, 0, 0, 512)],
    ids=["a 7B rank", "odd sizes", "one head"],
)
@pytest.mark.parametrize("role", ROLES)
def test_each_kernel_equals_plain_torch(role, shapes, dtype):
    assert find_problem(role, "triton", shapes, CPU, dtype) is None


@interpreted
@pytest.mark.parametrize("programs", [1, 9, 40, 512])
def test_any_split_of_the_context_gives_the_same_result(monkeypatch, programs):
    monkeypatch.setattr(triton_attention, "_BUSY_PROGRAMS", programs)
    trial, shapes = attention_trial([1] * 4, [31, 33, 257, 2100]), Shapes(0, 0, 18, 1, 16, 0, 0, 256)
    ours, plain = (
        trial(kernel, shapes, Inputs(torch.float32, CPU, torch.float32))
        for kernel in (triton_attention.decode, plain_attention.paged)
    )
    torch.testing.assert_close(ours, plain)


@interpreted
@pytest.mark.parametrize("kind", get_args(CodeKind))
@pytest.mark.parametrize("groups", GROUPS)
def test_the_product_with_quantized_weights(kind, groups):
    assert_packed_product_is_right(precision._triton_product, kind, groups, [2])


@interpreted
@pytest.mark.parametrize("kind", get_args(CodeKind))
def test_that_product_passes_its_check_in_float16(kind):
    assert precision.triton_problem(kind, CPU, torch.float16) is None


@interpreted
@pytest.mark.parametrize("cache", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_attention_over_an_8_bit_cache(role, cache):
    assert find_problem(role, "triton", Shapes(0, 0, 2, 1, 16, 0, 0, 256, cache), CPU, torch.float16) is None


@interpreted
def test_whole_requests_on_triton_alone(make_engine, reference, monkeypatch):
    monkeypatch.setattr(select, "usable_back_ends", lambda device, dtype: {"triton", PLAIN})
    monkeypatch.setattr("engine.config.EngineConfig.page_size", 256)
    engine = make_engine(cuda_graphs=(3,), max_batch_prefill_tokens=50, max_total_tokens=512, max_batch_size=4)
    [runner] = engine.ranks.runners
    assert [role for role, name in runner.kernels.back_ends.items() if name == "triton"] == ROLES
    with torch.inference_mode():
        runner.cache.fill_(torch.nan)  # unwritten slots must not be read
    system = [{"role": "system", "content": ""}]
    assert_batch_agrees(engine, [system + user(B), system + user("Hi")], reference, greedy(3))


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_each_kernel_compiles_within_the_cards_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_triton", str(capability)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-3000:]
    shared = json.loads(ended.stdout)
    # Decoding has a second kernel, which merges the splits.
    assert len(shared) == len(ROLES) + 1 + (capability == 80)
    assert 0 < max(shared.values()) <= SHARED_KIB[capability] * 1024
