"""The C++ kernels against torch, in each form that this processor can run or imitate."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.cli.verify.judge import ask_engine, judge
from engine.checkpoint.quant.weight import QuantType
from engine.errors import SetupError
from engine.kernels import precision
from engine.kernels.contract import DeltaWeights, StateLayout
from engine.kernels.native import compiler, library, linear, ops
from engine.kernels.native.linear import NativeLinear
from engine.kernels.native.recording import record
from engine.kernels.precision import select_precision
from engine.kernels.select import CANDIDATES, NATIVE, PLAIN, load_kernel
from engine.kernels.self_check import (
    DeltaShapes,
    Inputs,
    Shapes,
    attention_trial,
    check_kernel,
    delta_trial,
    require_close,
)
from engine.kernels.torch import attention
from engine.kernels.torch.gated_delta import gated_delta
from engine.kernels.torch.ops import rotate
from engine.model.text import TextDecoder
from engine.types import CONTINUED, DISCARDED, FRESH, SPECULATIVE_ROWS
from tests.support.agreement import assert_16_bit_error_is_small, assert_agrees, assert_batch_agrees, greedy
from tests.support.chats import CHATS
from tests.support.packed import GROUPS, assert_packed_matmul_is_right

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[3]
TARGETS = {
    "native": ["-march=native"],
    "AVX2": ["-O0", "-march=x86-64-v3"],
    "four lanes": ["-O0", "-march=x86-64-v2"],
    "AVX-512 VNNI": ["-O0", "-w", "-march=x86-64-v3", "-include", str(ROOT / "tests/support/emulate_avx512.h")],
}


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    if request.param != "native" and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs an x86 processor with AVX2")
    built = library.build(TARGETS[request.param])
    with pytest.MonkeyPatch.context() as patch:
        for module in (linear, ops):
            patch.setattr(module, "library", lambda: built)
        patch.setattr(ops, "_threads", lambda: 3)
        patch.setattr(linear, "_threads", lambda: 3)
        yield request.param


def seeded():
    return Inputs(torch.float32, CPU, torch.float32)


rows = st.integers(1, 9) | st.integers(20, 70)
sides = st.integers(1, 200) | st.integers(1000, 1200)


@settings(max_examples=40)
@given(rows, st.integers(2, 200), sides, st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.booleans())
def test_products_of_any_size(target, m, n, k, dtype, biased):
    make = seeded()
    x, weight, bias = make.values(m, k), make.values(n, k).to(dtype), make.values(n) if biased else None
    expected = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    torch.testing.assert_close(NativeLinear(weight, bias)(x).double(), expected, rtol=0, atol=1e-5 * k**0.5)


@pytest.mark.parametrize(("m", "n", "k"), [(2101, 3, 4100), (31, 1100, 600), (530, 130, 70)])
def test_products_in_several_bands_and_blocks(target, m, n, k):
    make = seeded()
    x, weight, bias = make.values(m, k), make.values(n, k).bfloat16(), make.values(n)
    expected = F.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(NativeLinear(weight, bias)(x).double(), expected, rtol=0, atol=1e-5 * k**0.5)


def int8_scale(values):
    return values.abs().amax(dim=1, keepdim=True) / 127


def int8_scale_without_vnni(values):
    """Columns 0, 1, 4 and 5 of every eight are summed in 16 bits, and so are the other four."""
    eights = F.pad(values, (0, -values.shape[1] % 8)).unflatten(1, (-1, 2, 2, 2))
    reach = torch.maximum(*(side.clamp(min=0).sum(dim=(2, 4)) for side in (eights, -eights)))
    return reach.flatten(1).amax(dim=1, keepdim=True) / 126


def rounded(values, scale_of):
    return (values / scale_of(values)).round() * scale_of(values)


def as_int8_products_see(x, target):
    has = torch.cpu.get_capabilities()
    if len(x) <= SPECULATIVE_ROWS or target == "four lanes" or not has.get("avx2"):
        return x
    vnni = target == "AVX-512 VNNI" or (target == "native" and (has.get("avx512_vnni") or has.get("avx_vnni")))
    scale_of = int8_scale if vnni else int8_scale_without_vnni
    return torch.cat([rounded(group, scale_of) for group in x.split(128, dim=1)], 1)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 9, 70), (SPECULATIVE_ROWS, 50, 1100), (64, 70, 128), (SPECULATIVE_ROWS + 1, 20, 2300), (2100, 5, 30)],
)
def test_int8_rounds_each_row_of_weights_and_each_group_of_many_activations(target, m, n, k):
    make = seeded()
    weight, bias = make.values(n, k), make.values(n)
    x = make.values(m, k).mul_(10).round_() + 0.25
    x[:, ::128] = 127  # with the next line, either scale is a power of two, so both sides round alike
    x[:, 1::128], x[:, 4::128], x[:, 5::128] = 125, -3, -8
    x[:, 128:256] *= 1024  # an outlier coarsens only its own group
    expected = F.linear(as_int8_products_see(x, target), rounded(weight, int8_scale), bias)
    require_close(NativeLinear(weight, bias, int8=True)(x), expected, 1e-5)


def test_int8_sums_do_not_overflow(target):
    """Multiply the largest weights, in every pattern of signs, by every pattern of values that round upwards."""
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 8).repeat(1, 16)
    x = signs * torch.tensor([31.6, 31.6, 31.6, 31.6, 31.6, 31.2, 31.6, 31.2]).repeat(16)
    expected = F.linear(as_int8_products_see(x, target), signs)
    require_close(NativeLinear(signs, None, int8=True)(x), expected, 1e-5)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(target, int8, m, bad):
    make = seeded()
    x = make.values(m, 90)
    x[1, 70] = bad
    finite = NativeLinear(make.values(33, 90), None, int8=int8)(x).isfinite()
    assert finite.sum(dim=1).tolist() == [0 if row == 1 else 33 for row in range(m)]


@pytest.mark.parametrize("role", [role for role, names in CANDIDATES.items() if NATIVE in names])
@pytest.mark.parametrize("shapes", [Shapes(96, 40, 6, 1, 128, 1, 80, 16), Shapes(61, 101, 3, 3, 12, 2, 20, 256)])
def test_each_role(target, role, shapes):
    check_kernel(role, load_kernel(role, NATIVE), load_kernel(role, PLAIN), shapes, CPU, torch.float32)


@pytest.mark.parametrize("role", ["rope_and_cache", "decode", "images"])
@pytest.mark.parametrize(("size", "turning"), [(256, 64), (24, 6)])
def test_large_heads_of_which_a_part_rotates(target, role, size, turning):
    shapes = Shapes(0, 0, 8, 2, size, 1, 64, 16, rotary_size=turning)
    check_kernel(role, load_kernel(role, NATIVE), load_kernel(role, PLAIN), shapes, CPU, torch.float32)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 4) | st.integers(1, 150), st.integers(0, 600)), min_size=1, max_size=3),
    st.integers(1, 7),
    st.integers(1, 2),
)
def test_attention_over_any_lengths(target, lengths, group, kv_heads):
    trial = attention_trial([new for new, _ in lengths], [new + past for new, past in lengths])
    shapes = Shapes(0, 0, group * kv_heads, kv_heads, 16, 0, 0, 16)
    require_close(*(trial(kernel, shapes, seeded())[0] for kernel in (ops.paged, attention.paged)), 1e-5)


@st.composite
def delta_chunks(draw):
    """Up to three runs. Each has two slots of its own, and all may read slot 0."""
    chunks = []
    for own in range(1, 2 * draw(st.integers(1, 3)), 2):
        source = draw(st.sampled_from([FRESH, 0, own]))
        for length in draw(st.lists(st.integers(1, 3) | st.integers(1, 40), min_size=1, max_size=3)):
            chunks.append((length, source, draw(st.sampled_from([DISCARDED, own, own + 1]))))
            source = CONTINUED
    return chunks


@settings(max_examples=25)
@given(delta_chunks(), st.integers(1, 3), st.sampled_from([(8, 12), (12, 8), (24, 80), (32, 128)]), st.integers(2, 4))
def test_the_delta_rule_over_any_chunks(target, chunks, group, sizes, conv_width):
    shapes = Shapes(0, 0, 0, 0, 0, 0, 0, 16, delta=DeltaShapes(2, 2 * group, *sizes, conv_width))
    results = (delta_trial(chunks)(kernel, shapes, seeded()) for kernel in (ops.gated_delta, gated_delta))
    for actual, expected in zip(*results, strict=True):
        require_close(actual, expected, 1e-4)


def delta_inputs(tokens):
    """Two heads of 8 by 12, in views with gaps between their rows. The pools' three slots have never been written."""
    make = seeded()
    weights = DeltaWeights(make.values(4, 40), torch.tensor([0.1, 3]), make.values(2), make.values(12), 1e-6)
    pools = torch.full((3, 2, 3, 40), torch.nan)[:, 1], torch.full((3, 2, 2, 8, 12), torch.nan)[:, 1]
    return *make.values(tokens, 68).split([64, 4], dim=1), weights, *pools


def test_a_replay_of_the_delta_rule_follows_the_layout_and_reads_no_unwritten_slot(target):
    ours, plain = delta_inputs(2), delta_inputs(2)
    layout = StateLayout(*map(seeded().integers, ([0, 0, 0], [FRESH] * 2, [DISCARDED] * 2)))
    replay = record(lambda: ops.gated_delta(layout)(*ours))
    steps = ([0, 1, 2], [FRESH] * 2, [2, 0]), ([0, 1, 2], [0, 2], [0, 1]), ([0, 2, 2], [1, FRESH], [1, DISCARDED])
    for step in steps:
        for table, values in zip(layout, step, strict=True):
            table.copy_(torch.tensor(values))
        require_close(replay(), gated_delta(layout)(*plain), 1e-5)


@pytest.mark.parametrize("tokens", [1, 30])
def test_a_state_that_fades_becomes_zero_and_not_denormal(target, tokens):
    qkvz, ba, weights, conv_states, states = delta_inputs(tokens)
    ba[:, :2], ba[:, 2:] = -1e4, 100  # nothing is written, and the heads keep e^-25 and e^-1000 of their states
    weights = weights._replace(rate=torch.tensor([0.25 / tokens, 10]), dt_bias=torch.zeros(2))
    layout = StateLayout(*map(seeded().integers, ([0, tokens], [0], [0])))
    assert ops.gated_delta(layout)(qkvz, ba, weights, conv_states.zero_(), states.fill_(1e-30)).isfinite().all()
    assert not states[0].any()
    assert (states[1] * 1e-11).all()  # torch's own arithmetic still has denormals


@pytest.mark.parametrize("kind", get_args(QuantType))
@pytest.mark.parametrize("groups", GROUPS)
def test_quantized_weights(target, kind, groups):
    assert_packed_matmul_is_right(linear.packed_matmul, kind, groups, [1, 3, 8, 30])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("head_size", [32, 12])
def test_a_quantized_kv_cache(target, dtype, head_size):
    for role in ("decode", "prefill"):
        check_kernel(
            role, ops.paged, attention.paged, Shapes(0, 0, 4, 2, head_size, 0, 0, 16, dtype), CPU, torch.float32
        )


@pytest.mark.parametrize(("count", "width"), [(1, 1), (3, 61), (70, 1280)])
@pytest.mark.parametrize("mean", [0, 100])
def test_add_layer_norm(target, count, width, mean):
    make = seeded()
    (x, residual), (weight, bias) = make.values(2, count, width), make.values(2, width)
    total = x.add_(mean) + residual
    expected = F.layer_norm(total.double(), [width], weight.double(), bias.double(), 1e-2)
    require_close(ops.add_layer_norm(x, residual, weight, bias, 1e-2), expected, 1e-4)
    assert torch.equal(residual, total)


@pytest.mark.parametrize("size", [80, 20])
def test_queries_and_keys_are_rotated_together_and_attended_where_they_lie(target, size):
    make, lengths = seeded(), [700, 4, 97]
    qkv, (cos, sin) = make.values(sum(lengths), 6, size), make.values(2, sum(lengths), 1, size)
    actual, expected = (
        images(lengths, CPU)(*rotation(qkv[:, :4], cos, sin).chunk(2, dim=1), qkv[:, 4:])
        for images, rotation in ((ops.images, ops.rotate), (attention.images, rotate))
    )
    require_close(actual, expected, 1e-5)


def test_tanh_gelu(target):
    x = torch.cat([torch.linspace(-12, 12, 197), torch.tensor([-1e30, -1e4, 1e-30, 1e4, 1e30])]).view(2, 101)
    expected = F.gelu(x.double(), approximate="tanh")
    torch.testing.assert_close(ops.tanh_gelu(x).double(), expected, rtol=1e-5, atol=1e-12)


def test_extreme_values(target):
    x = torch.tensor([[-1e30, -1e4, -90, -20, -1e-30, 0, 20, 90, 1e4, 1e30]])
    expected = x * (1.702 * x).sigmoid()
    torch.testing.assert_close(ops.quick_gelu(x.clone()), expected, rtol=1e-5, atol=1e-12)
    q, k, v = (seeded().values(3, 150, 2, 16) * 30).unbind()
    require_close(ops.images([150], CPU)(q, k, v), attention.images([150], CPU)(q, k, v), 1e-3)


def test_weights_stay_in_16_bits_and_a_tied_head_is_not_copied(engine):
    [runner] = engine.ranks.runners
    assert [role for role, name in runner.kernels.back_ends.items() if name != NATIVE] == ["sample"]
    assert runner.text.embedding.dtype == torch.bfloat16
    assert runner.text.embedding is runner.text.head.plain_weight


def test_bfloat16_matmuls_on_a_processor_that_has_them(make_engine, reference, monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: True)
    engine = make_engine(dtype="auto")
    assert str(engine.ranks.runners[0].precision) == "float32 with bfloat16 products"
    assert_16_bit_error_is_small(engine, reference, torch.bfloat16)
    assert not make_engine(dtype="float32").ranks.runners[0].precision.bfloat16_matmuls


@pytest.mark.parametrize("num_shard", [1, 3])
def test_int8_loses_no_more_than_transformers_would_with_the_same_rounding(make_engine, tiny, num_shard):
    engine = make_engine(quantize="int8", num_shard=num_shard)
    answers = {"images": ask_engine(engine, [CHATS["several images"]])}
    [row] = judge(answers, tiny, engine.spec, torch.float32, "cpu")
    assert row.result == "pass"
    assert row.gap > row.allowed / 10  # it was rounded


@pytest.mark.parametrize("setting", [{"dtype": "bfloat16"}, {"attention_backend": "torch"}])
def test_int8_says_what_is_in_its_way(make_engine, setting):
    with pytest.raises(SetupError, match=f"--quantize int8 cannot be used.*--{next(iter(setting)).replace('_', '-')}"):
        make_engine(quantize="int8", **setting)


@pytest.mark.parametrize("cxx", ["no-such-compiler", "false"])
def test_without_a_working_compiler_torch_gives_the_same_answers(make_engine, reference, monkeypatch, caplog, cxx):
    monkeypatch.setenv("CXX", cxx)
    monkeypatch.setattr(linear, "library", library.library.__wrapped__)
    precision.native_problem.cache_clear()
    try:
        engine = make_engine(num_shard=2)
        with pytest.raises(SetupError, match="needs the native kernels, which failed"):
            make_engine(quantize="int8")
    finally:
        precision.native_problem.cache_clear()
    assert caplog.text.count("FALLBACK: The native CPU kernels failed") == 1
    assert set(engine.ranks.runners[0].kernels.back_ends.values()) == {PLAIN}
    assert_batch_agrees(engine, list(CHATS.values()), reference)


def test_the_library_is_kept_and_a_damaged_one_or_an_unusable_folder_is_survived(tmp_path, monkeypatch):
    sources, log = tmp_path / "sources", tmp_path / "log"
    sources.mkdir()
    (sources / "kernels.cpp").write_text('extern "C" __attribute__((visibility("default"))) int f() { return 7; }')
    (tmp_path / "cxx").write_text(f'#!/bin/sh\necho "$@" >> {log}\nexec c++ "$@"\n')
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.setattr(compiler, "_SOURCES", sources)
    monkeypatch.setattr(library, "_SIGNATURES", {})
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))

    def compilations_after(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        assert library.build([]).f() == 7
        return log.read_text().count("-shared")

    assert [compilations_after(tmp_path / "cache") for _ in range(2)] == [1, 1]
    assert compilations_after(log) == 2  # a file
    [kept] = (tmp_path / "cache/qwen2vl").glob("*.so")
    (tmp_path / "other/qwen2vl").mkdir(parents=True)
    (tmp_path / "other/qwen2vl" / kept.name).touch()
    assert [compilations_after(tmp_path / "other") for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("name", ["tiny", "qwen3_vl"])
def test_decode_steps_are_replayed_without_the_models_python(make_engine, references, monkeypatch, name):
    engine, calls, call = make_engine(name), [], TextDecoder.__call__
    assert engine.ranks.in_use.graph_sizes == [1, 2, 4]
    monkeypatch.setattr(TextDecoder, "__call__", lambda *args: calls.append(1) or call(*args))
    chats = list(CHATS.values())
    answers = engine.generate([engine.request(chat, greedy(3 + 5 * i)) for i, chat in enumerate(chats)])
    assert len(calls) == 1  # for the prompts
    for answer, chat in zip(answers, chats, strict=True):
        assert_agrees(answer, chat, references(name))


def test_shards_that_chose_different_dtypes_do_not_start(make_engine, monkeypatch):
    chosen = iter(["float32", "bfloat16"])
    monkeypatch.setattr(
        "engine.runtime.runner.select_precision",
        lambda c, device: select_precision(replace(c, dtype=next(chosen)), device),
    )
    with pytest.raises(SetupError, match="different dtypes"):
        make_engine(num_shard=2, dtype="auto")
