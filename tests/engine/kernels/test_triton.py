"""The Triton kernels in Triton's interpreter, which has neither bfloat16 nor inline PTX."""

from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch

from deployments.cli.verify.reference import Reference
from engine.checkpoint.quant.weight import QuantType
from engine.kernels.select import CANDIDATES, DELTA_ROLES, find_problem
from engine.kernels.self_check import (
    DeltaShapes,
    Inputs,
    Shapes,
    attention_trial,
    check_experts,
    random_quantized_weight,
    require_close,
)
from engine.kernels.torch import attention
from engine.kernels.torch.sampling import sample
from engine.kernels.triton import layers
from tests.support.adapters import merged, write_adapter
from tests.support.agreement import assert_batch_agrees, greedy, kv_pages
from tests.support.chats import png, user
from tests.support.checkpoints import load
from tests.support.interpreter import quicken_interpreter, use_triton
from tests.support.packed import GROUPS
from tests.support.quantized import write_quantized
from tests.support.sampling import sampling_rows

pytest.importorskip("triton")
from engine.kernels.triton import experts, launch, matmul, paged_attention, sampling

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, scripts/gpu-check runs them for real"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy warns about masked lanes and integer wrap-around
]
CPU = torch.device("cpu")
SYSTEM = [{"role": "system", "content": ""}]  # in place of the longer default


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quicken_interpreter(monkeypatch)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        (Shapes(3584, 2368, 7, 1, 128, 2, 80, 64), torch.float16),
        (Shapes(200, 0, 4, 2, 24, 1, 72, 16), torch.float32),
        (Shapes(64, 76, 1, 1, 8, 1, 8, 256), torch.float16),
    ],
    ids=["a 7B rank", "odd sizes", "one head"],
)
@pytest.mark.parametrize("role", [role for role in CANDIDATES if role not in DELTA_ROLES])
def test_each_kernel_equals_plain_torch(role, shapes, dtype):
    assert find_problem(role, "triton", shapes, CPU, dtype) is None


@pytest.mark.parametrize("role", ["decode", "prefill", "images", "add_rms_norm", "rope_and_cache"])
def test_the_kernels_at_the_sizes_of_qwen3_5(role):
    """Heads of 256 of which 64 channels rotate, vision heads of 64, and norms with float32 weights."""
    shapes = Shapes(1024, 0, 2, 1, 256, 1, 64, 64, rotary_size=64, delta=DeltaShapes(1, 1, 128, 128))
    assert find_problem(role, "triton", shapes, CPU, torch.float16) is None


def assert_attention_is_right(query_lengths, kv_lengths, shapes):
    ours, plain = (
        attention_trial(query_lengths, kv_lengths)(kernel, shapes, Inputs(torch.float32, CPU, torch.float32))
        for kernel in (paged_attention.paged, attention.paged)
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("multiprocessors", [1, 5, 24])
def test_any_split_of_the_keys_gives_the_same_result(monkeypatch, multiprocessors):
    monkeypatch.setattr(paged_attention, "card", lambda device: launch.Card(0, multiprocessors))
    assert_attention_is_right([1] * 4, [31, 65, 257, 2300], Shapes(0, 0, 2, 1, 16, 0, 0, 64))


def test_more_sequences_than_the_list_of_work_reads_at_once():
    assert_attention_is_right([0] * 126 + [1, 3, 40, 1], [0] * 126 + [2, 9, 50, 70], Shapes(0, 0, 1, 1, 16, 0, 0, 16))


def test_a_long_sequence_gets_most_of_the_programs(monkeypatch):
    listed = []

    def noting(kernel, grid, *args, **settings):
        launch.launch(kernel, grid, *args, **settings)
        listed.extend(args[:1] if kernel is paged_attention._list_work_kernel else ())

    monkeypatch.setattr(paged_attention, "card", lambda device: launch.Card(0, 10))
    monkeypatch.setattr(paged_attention, "launch", noting)
    assert_attention_is_right([1] * 4, [60, 2400, 60, 60], Shapes(0, 0, 1, 1, 16, 0, 0, 64))
    [work] = listed
    assert work[work[:, 1] > 0, 0].bincount().tolist() == [1, 13, 1, 1]


@pytest.mark.parametrize("cache", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_attention_over_an_8_bit_cache(role, cache):
    assert find_problem(role, "triton", Shapes(0, 0, 2, 1, 16, 0, 0, 64, cache), CPU, torch.float16) is None


@pytest.mark.parametrize("kind", get_args(QuantType))
@pytest.mark.parametrize("groups", GROUPS)
def test_the_matmul_with_quantized_weights(monkeypatch, kind, groups):
    monkeypatch.setattr(matmul, "card", lambda device: launch.Card(0, 8))  # so that the columns are split
    monkeypatch.setattr(matmul, "MOST_FUSED_ROWS", 2)
    matrix, make = random_quantized_weight(kind, 37, GROUPS[groups]), Inputs(torch.float32, CPU, torch.float32)
    layer = layers.linear(CPU, torch.float32, matrix, bias := make.values(37))
    for x in (make.values(rows, matrix.shape[1]) for rows in (2, 3)):
        require_close(layer(x), x @ matrix.dense().T + bias, 1e-4)
    assert not matmul._arrivals(CPU).any()


@pytest.mark.parametrize("kind", get_args(QuantType))
def test_that_matmul_passes_its_check_in_float16(kind):
    assert layers.linear_problem(kind, CPU, torch.float16) is None


@pytest.mark.parametrize("kind", [None, "int4"])
def test_the_experts_pass_their_check_in_float16(kind):
    assert layers.experts_problem(kind, CPU, torch.float16) is None


def test_ten_of_512_experts_are_chosen_as_torch_chooses_them():
    logits = torch.randn(2, 512, generator=torch.manual_seed(0))
    (shares, routes), (top, chosen) = experts._route(logits, 10), logits.topk(10)
    torch.testing.assert_close(shares, top.softmax(dim=1).flatten())
    assert routes.experts.tolist() == chosen.flatten().tolist()


def test_that_check_notices_an_expert_too_few():
    def fewer(gate_up, down, per_token):
        return layers.experts(CPU, torch.float16, gate_up, down, per_token - 1)

    with pytest.raises(Exception, match="relative error"):
        check_experts(fewer, None, CPU, torch.float16)


def test_a_row_of_nan_leaves_the_other_rows_of_the_experts_alone():
    make = Inputs(torch.float32, CPU, torch.float32)
    layer = layers.experts(CPU, torch.float32, make.values(3 * 32, 16), make.values(3 * 16, 16), 2)
    x, logits = make.values(4, 16), make.values(4, 3)
    expected = layer(x, logits)
    x[0], logits[0] = torch.nan, torch.nan
    torch.testing.assert_close(layer(x, logits)[1:], expected[1:])


@pytest.mark.parametrize(
    ("top_p", "top_k", "min_p"),
    [(1, 0, 0), (0.9, 0, 0), (0, 0, 0), (1, 7, 0), (0.8, 30, 0), (0.99, 5000, 0), (0.8, 30, 0.2), (1, 0, 1)],
)
def test_the_threshold_search_keeps_what_a_sort_keeps(top_p, top_k, min_p):
    logits = 2 * torch.randn(12, 1300, generator=torch.manual_seed(0))
    logits[::2] = logits[::2].round()  # with many ties
    logits[1, 5:] = logits[2, ::2] = -torch.inf
    logits[3], logits[4, 9], logits[5, 9] = -torch.inf, torch.inf, torch.nan
    rows = sampling_rows(1.5, top_p, top_k, range(-6, 6), range(12), min_p)
    assert sampling.sample(logits, rows).tolist() == sample(logits, rows).tolist()


@pytest.fixture
def start(monkeypatch):
    use_triton(monkeypatch)
    return partial(load, max_batch_prefill_tokens=20, max_total_tokens=512, max_batch_size=4, cuda_graphs=(0,))


def test_whole_requests_on_triton_alone(start, tiny, reference):
    engine = start(tiny)
    [runner] = engine.ranks.runners
    assert set(runner.kernels.back_ends.values()) == {"triton"}
    with torch.inference_mode():
        for pages in kv_pages(engine):
            pages.fill_(torch.nan)  # unwritten slots must not be read
    assert_batch_agrees(engine, [SYSTEM + user("Hi"), SYSTEM + user(png(56, 84, 0))], reference, greedy(3))


def test_grouped_experts_and_normalized_heads(start, standin, references):
    engine = start(standin("qwen3_vl_moe"))
    assert all(layer.mlp.capturable for layer in engine.ranks.runners[0].text.layers)
    assert_batch_agrees(engine, [SYSTEM + user(png(64, 64, 0))], references("qwen3_vl_moe"), greedy(2))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_padded_vision_mlp_with_an_adapter(monkeypatch, standin, tmp_path, quantized):
    """The MLP is padded from 172 to 192 channels. Only the quantized matmuls need Triton here."""
    use_triton(monkeypatch, roles=False)
    stored = plain = standin("qwen2_5_vl")
    if quantized:
        stored, plain = write_quantized("fp8 by row", stored, tmp_path, layers=r".*visual.*mlp\..*_proj\.weight")
    write_adapter(standin("qwen2_5_vl"), tmp_path / "adapter", target_modules="all-linear")
    engine, chat = load(stored, lora_adapters=(f"a={tmp_path}/adapter",)), SYSTEM + user(png(56, 56, 0))
    assert engine.ranks.runners[0].features.split.blocks[0].up(torch.zeros(1, 64)).shape == (1, 2 * 192)
    assert_batch_agrees(engine, [chat], Reference(plain), greedy(2))
    assert_batch_agrees(engine, [chat], merged(plain, tmp_path / "adapter"), replace(greedy(2), adapter_id="a"))
