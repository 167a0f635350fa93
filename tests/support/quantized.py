"""Quantized checkpoints, each beside a plain one that holds the values which another library reads from it.

A scheme takes one weight, and returns its quantized tensors by suffix and their dequantized values.
"""

import re
from functools import partial

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor as PackedCompressor
from compressed_tensors.compressors.pack_quantized.base import unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, quantize
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from tests.support.checkpoints import rewritten, tensors_of


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(weight, groups, bits):
    """[groups, rows], such that random codes give weights of about the right size."""
    return (weight.float().std() / 2**bits * (1.5 + 2 * torch.rand(groups, len(weight)))).half()


def _decompressed(tensors, **args):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**args))
    return PackedCompressor.decompress(tensors | {"weight_scale": tensors["weight_scale"].float()}, scheme)["weight"]


def awq(weight):
    rows, columns = weight.shape
    groups = columns // 64
    tensors = {"qweight": _words(columns, rows // 8), "qzeros": _words(groups, rows // 8)}
    tensors["scales"] = _scales(weight, groups, 4)
    converted = AutoAWQConverter(group_size=64).process({f"x.{name}": tensor for name, tensor in tensors.items()})
    converted = {name.removeprefix("x."): tensor for name, tensor in converted.items()}
    return tensors, _decompressed(converted, num_bits=4, symmetric=False, group_size=64)


def gptq(weight, bits=4, scattered=False):
    """AutoGPTQ cannot be installed beside today's torch. A test holds this arithmetic to what it computed."""
    (rows, columns), each = weight.shape, 32 // bits
    groups = torch.arange(columns) // 64
    groups = groups[torch.randperm(columns)] if scattered else groups
    count = int(groups.max()) + 1
    qweight, qzeros, scales = _words(columns // each, rows), _words(count, rows // each), _scales(weight, count, bits)
    codes = unpack_from_int32(qweight, bits, torch.Size([columns, rows]), packed_dim=0).float()
    zeros = unpack_from_int32(qzeros, bits, torch.Size([count, rows])).float() + 1
    values = ((codes - zeros[groups]) * scales[groups]).T
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": groups.int()}, values


def fp8(weight, strategy="channel"):
    args = QuantizationArgs(
        type="float", strategy=strategy, block_structure=[128, 128] if strategy == "block" else None
    )
    shape = {"tensor": [1], "channel": [len(weight), 1], "block": [-(-side // 128) for side in weight.shape]}[strategy]
    scale = weight.float().abs().max() / 448 * (1 + torch.rand(shape))
    codes = quantize(weight.float(), scale, None, args, torch.float8_e4m3fn)
    name = "weight_scale_inv" if strategy == "block" else "weight_scale"
    return {"weight": codes, name: scale}, dequantize(codes, scale, None, args, torch.float32)


def packed_int4(weight):
    args = {"num_bits": 4, "symmetric": False, "group_size": 32}
    scale = _scales(weight, weight.shape[1] // 32, 4).T.contiguous() * 2
    zeros = torch.randint(-2, 3, scale.shape, dtype=torch.int8)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**args))
    tensors = PackedCompressor.compress(
        {"weight": weight.half(), "weight_scale": scale, "weight_zero_point": zeros}, scheme
    )
    return tensors, _decompressed(tensors, **args)


def int8(weight):
    args, scale = QuantizationArgs(strategy="channel"), weight.float().abs().amax(1, keepdim=True) / 127
    codes = quantize(weight.float(), scale, None, args, torch.int8)
    return {"weight": codes, "weight_scale": scale}, dequantize(codes, scale, None, args, torch.float32)


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    ignore = ["lm_head", "re:.*visual.*", "re:.*mlp.gate$"]
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ignore}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
SCHEMES = {
    "awq": (awq, {"quant_method": "awq", "group_size": 64, "version": "GEMM", "modules_to_not_convert": ["visual"]}),
    "gptq": (gptq, _GPTQ),
    "gptq in activation order": (partial(gptq, scattered=True), _GPTQ | {"desc_act": True}),
    "gptq 8-bit": (partial(gptq, bits=8), _GPTQ | {"bits": 8}),
    "fp8 by row": (fp8, _compressed("float-quantized", type="float", num_bits=8, strategy="channel")),
    "fp8 by tensor": (partial(fp8, strategy="tensor"), {"quant_method": "fp8", "ignored_layers": ["model.visual"]}),
    "fp8 by block": (
        partial(fp8, strategy="block"),
        {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["visual", "mlp.gate"]},
    ),
    "compressed int4": (packed_int4, _compressed("pack-quantized", type="int", num_bits=4, group_size=32)),
    "compressed int8": (int8, _compressed("int-quantized", type="int", num_bits=8, strategy="channel")),
}


def write_quantized(scheme, source, out, layers=r"model\..*layers\..*_proj\.weight"):
    """Returns the quantized folder and the plain one."""
    (make, config), plain, stored = SCHEMES[scheme], tensors_of(source), {}
    torch.manual_seed(0)
    for name, weight in plain.items():
        if re.fullmatch(layers, name):
            tensors, plain[name] = make(weight)
            stored |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
        else:
            stored[name] = weight
    return rewritten(source, out / "stored", stored, quantization_config=config), rewritten(
        source, out / "plain", plain
    )


def write_bitsandbytes(source, out, **options):
    """Quantized and saved by transformers."""
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForImageTextToText.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(rewritten(source, out / "stored", {}))
    stored, plain = tensors_of(out / "stored"), tensors_of(source)
    for name in plain:
        if state := {key: tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}:
            state = QuantState.from_dict(state, "cpu")
            state.dtype = torch.float32
            plain[name] = dequantize_4bit(stored[name], state)
    assert any(tensor.dtype == torch.float32 for tensor in plain.values())
    return out / "stored", rewritten(source, out / "plain", plain)
