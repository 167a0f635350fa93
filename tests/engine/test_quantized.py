"""Quantized weights against transformers on the values that other libraries read from them; and an FP8 KV cache."""

import math
import sys
from functools import cache

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given
from hypothesis import strategies as st

from deployments.cli.verify.judge import ask_engine, judge
from deployments.cli.verify.reference import Reference
from deployments.cli.verify.rounding import round_cache
from deployments.cli.verify.widened import plain_checkpoint
from engine.checkpoint.layout import layers
from engine.checkpoint.quant import formats
from engine.checkpoint.quant.config import AT_LOAD
from engine.checkpoint.spec import Quantization
from engine.errors import SetupError
from engine.kernels import precision
from engine.local import EngineConfig
from tests.support.agreement import assert_batch_agrees, gaps, greedy, kv_pages
from tests.support.chats import CHATS
from tests.support.checkpoints import load, rewritten, tensors_of
from tests.support.quantized import SCHEMES, fp8, gptq, write_bitsandbytes, write_quantized

CPU = torch.device("cpu")
SOME = [CHATS["one image"], CHATS["text"]]


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    return cache(lambda scheme: write_quantized(scheme, tiny, tmp_path_factory.mktemp("quantized")))


@pytest.fixture
def packed(monkeypatch):
    """Collects every packed quantized matrix, with None where packing would have saved nothing."""
    made, pack = [], precision.pack
    monkeypatch.setattr(precision, "pack", lambda codes: made.append(pack(codes)) or made[-1])
    return made


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_stored_format(quantized, scheme):
    stored, plain = quantized(scheme)
    reference = Reference(plain)
    for config in ({}, {"num_shard": 3}, {"num_shard": 2, "attention_backend": "torch"}):
        assert_batch_agrees(load(stored, **config), SOME, reference, greedy(3))


@pytest.mark.parametrize("scheme", ["awq", "gptq 8-bit", "fp8 by row", "fp8 by block", "compressed int4"])
def test_weights_stay_packed_and_take_what_was_planned(quantized, engine, packed, scheme):
    [runner], [unquantized] = load(quantized(scheme)[0]).ranks.runners, engine.ranks.runners
    matrices = [each for each in layers(runner.spec) if each.kind == "matrix" and each.name.startswith("model.")]
    saved = 2 * sum(math.prod(each.shape) for each in matrices) - sum(p.data.nbytes + p.scales.nbytes for p in packed)
    assert saved > 0
    assert unquantized.budget.weights - runner.budget.weights == saved


@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen3_5", "awq"), ("qwen3_5", "gptq in activation order"), ("qwen3_5_moe", "fp8 by block")]
)
def test_linear_attention_gated_heads_and_the_mtp_head(standin, tmp_path, family, scheme):
    chosen = r"(model|mtp)\..*layers\..*_proj(_qkv|_z)?\.weight"
    stored, plain = write_quantized(scheme, standin(family), tmp_path, chosen)
    assert any("in_proj_qkv." in name and not name.endswith(".weight") for name in tensors_of(stored))
    reference = Reference(plain)
    for config in ({"speculate": 2}, {"num_shard": 4}):
        assert_batch_agrees(load(stored, **config), SOME, reference, greedy(4))


def test_gptq_is_read_as_autogptq_reads_it():
    torch.manual_seed(0)
    tensors, values = gptq(torch.eye(32, 128), scattered=True)
    ours = formats.read("x", tensors, (32, 128), Quantization("gptq", 4, 64, True, zero_offset=1)).dense()
    by_autogptq_0_7_1 = [-0.03513, 0.37155, -0.06283, -0.09528, 0.61708, 0.20022]
    for weight in (ours, values):
        assert (weight @ torch.arange(128.0).sin())[:6].tolist() == pytest.approx(by_autogptq_0_7_1, abs=1e-4)


def test_a_layer_that_the_quantizer_skipped_beside_one_that_it_did_not(tiny, tmp_path):
    stored, plain = write_quantized("awq", tiny, tmp_path, layers=r".*(q_proj|up_proj|attn\.qkv|attn\.proj)\.weight")
    assert_batch_agrees(load(stored, num_shard=3), SOME, Reference(plain), greedy(3))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tiny", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("tiny", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16}),
        ("qwen2_5_vl", {"bnb_4bit_quant_type": "nf4"}),  # some rows end inside a block
    ],
)
def test_bitsandbytes_saved_or_at_load(standin, tmp_path, name, options):
    stored, plain = write_bitsandbytes(standin(name), tmp_path, **options)
    reference = Reference(plain)
    assert_batch_agrees(load(stored, num_shard=3), SOME, reference, greedy(3))
    if "bnb_4bit_use_double_quant" not in options:
        for num_shard in (1, 4):
            engine = load(standin(name), quantize=f"bitsandbytes-{options['bnb_4bit_quant_type']}", num_shard=num_shard)
            assert_batch_agrees(engine, SOME, reference, greedy(3))


def test_fp8_blocks_of_fused_experts_as_qwen_publishes_them(standin, tmp_path):
    source = standin("qwen3_vl_moe")
    plain, stored = tensors_of(source), tensors_of(source)
    for name, experts in Reference(source).model.named_parameters():
        if "experts" in name:
            tensors, values = zip(*(fp8(expert.data, "block") for expert in experts), strict=True)
            plain[name] = torch.stack(values)
            for suffix in ("", "_scale_inv"):
                stored[name + suffix] = torch.stack([each[f"weight{suffix}"] for each in tensors]).mT
    folder = rewritten(source, tmp_path / "stored", stored, quantization_config=SCHEMES["fp8 by block"][1])
    assert_batch_agrees(load(folder, num_shard=2), SOME, Reference(rewritten(source, tmp_path / "plain", plain)))


@pytest.mark.parametrize(
    ("name", "quantize"), [("tiny", "fp8"), ("qwen3_vl_moe", "bitsandbytes-nf4"), ("qwen3_5_moe", "fp8")]
)
def test_verify_gives_transformers_the_same_values(make_engine, name, quantize):
    engine = make_engine(name, quantize=quantize)
    config, answers = engine.ranks.runners[0].config, {"image": ask_engine(engine, SOME[:1])}
    with plain_checkpoint(config, torch.float32) as folder:
        assert [row.result for row in judge(answers, folder, engine.spec, torch.float32, "cpu")] == ["pass"]
    [unrounded] = judge(answers, config.checkpoint.metadata_folder(), engine.spec, torch.float32, "cpu")
    assert unrounded.result == "FAIL"


def test_fp8_at_load_rounds_as_compressed_tensors_does():
    weight, args = (
        torch.randn(9, 70, generator=torch.manual_seed(0)),
        QuantizationArgs(type="float", strategy="channel"),
    )
    scale, zero = calculate_qparams(weight.amin(1, keepdim=True), weight.amax(1, keepdim=True), args)
    torch.testing.assert_close(
        formats.quantize(weight, AT_LOAD["fp8"], None, 0, CPU).dense(), fake_quantize(weight, scale, zero, args)
    )


@given(st.sampled_from(["fp8", "bitsandbytes-nf4"]), st.sampled_from([48, 172, 192]), st.integers(0, 1), st.data())
def test_a_cut_changes_no_quantized_value(name, columns, dim, data):
    weight = torch.randn(70, columns, generator=torch.Generator().manual_seed(0))
    start = data.draw(st.integers(0, weight.shape[dim]))
    part = range(start, data.draw(st.integers(start, weight.shape[dim])))
    whole = formats.QUANTIZERS[name](weight, CPU).dense()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_QUANTIZED_AT_ONCE", 1000)
        cut = formats.quantize(weight, AT_LOAD[name], part, dim, CPU).dense()
    assert torch.equal(cut, whole.narrow(dim, start, len(part)))


def test_the_flag_must_fit_the_checkpoint(tiny, quantized, monkeypatch):
    stored = str(quantized("awq")[0])
    assert EngineConfig(stored, quantize="awq").read_spec() == EngineConfig(stored).read_spec()
    assert EngineConfig(str(quantized("fp8 by row")[0]), quantize="compressed-tensors").read_spec().quantization
    with pytest.raises(SetupError, match="already quantized as awq"):
        EngineConfig(stored, quantize="fp8").read_spec()
    with pytest.raises(SetupError, match="this one is not quantized"):
        EngineConfig(str(tiny), quantize="gptq").read_spec()
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(SetupError, match=r"install qwen2vl-serve\[bnb\]"):
        load(tiny, quantize="bitsandbytes-nf4")


def test_a_damaged_layer_is_named(quantized, tmp_path):
    stored, layer = quantized("awq")[0], "model.layers.1.mlp.up_proj"
    tensors = tensors_of(stored)
    with pytest.raises(SetupError, match=f"{layer} cannot be read as awq: its scales do not fit"):
        load(rewritten(stored, tmp_path / "short", tensors | {f"{layer}.scales": tensors[f"{layer}.scales"][:1]}))
    del tensors[f"{layer}.qzeros"]
    with pytest.raises(SetupError, match=f"lacks {layer}.qzeros"):
        load(rewritten(stored, tmp_path / "missing", tensors))


@pytest.mark.parametrize("back_end", ["auto", "torch"])
@pytest.mark.parametrize(
    ("setting", "dtype"), [("bfloat16", torch.bfloat16), ("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_a_quantized_kv_cache_loses_what_it_would_in_transformers(make_engine, tiny, back_end, setting, dtype):
    engine, chat = make_engine(kv_cache_dtype=setting, attention_backend=back_end, cuda_graphs=(1,)), SOME[0]
    [runner] = engine.ranks.runners
    assert {pages.dtype for pages in kv_pages(engine)} == {dtype}
    assert sum(pages[0, 0].nbytes for pages in kv_pages(engine)) == runner.budget.kv_bytes_per_token
    assert not engine.ranks.in_use.fell_back
    completion, reference = engine.chat(chat, greedy(8)), Reference(tiny)
    from_exact = torch.tensor(gaps(completion, reference.logprobs(chat, completion.token_ids))).mean()
    round_cache(reference.model, dtype)
    from_rounded = torch.tensor(gaps(completion, reference.logprobs(chat, completion.token_ids))).mean()
    assert from_rounded < from_exact / 4  # a value near a tie may round the other way
