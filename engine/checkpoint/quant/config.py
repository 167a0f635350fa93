"""From a checkpoint's `quantization_config`, or from `--quantize`, to a `Quantization`."""

import re
from collections.abc import Iterable
from typing import Any

from engine.checkpoint.spec import Quantization
from engine.errors import SetupError

Config = dict[str, Any]

AT_LOAD = {
    "int8": Quantization("int8", 8, at_load=True),
    "fp8": Quantization("fp8", 8, at_load=True),
    "bitsandbytes-nf4": Quantization("bitsandbytes-nf4", 4, 64, at_load=True),
    "bitsandbytes-fp4": Quantization("bitsandbytes-fp4", 4, 64, at_load=True),
}


def with_flag(stored: Quantization | None, flag: str | None) -> Quantization | None:
    """`--quantize` may name the checkpoint's own format, as TGI requires, or one to quantize to at load."""
    if flag is None or (stored and (stored.name == flag or (stored.name, flag) == ("fp8", "compressed-tensors"))):
        return stored
    if stored:
        raise SetupError(
            f"--quantize is {flag}, but the checkpoint is already quantized as {stored.name}. Leave it out."
        )
    if flag not in AT_LOAD:
        raise SetupError(
            f"--quantize {flag} needs a checkpoint that was saved that way, and this one is not quantized."
        )
    return AT_LOAD[flag]


def read_quantization(config: Config) -> Quantization:
    method = config.get("quant_method", "bitsandbytes" if "load_in_4bit" in config else None)
    if method not in (names := list(_METHODS)):
        raise SetupError(f"The checkpoint is quantized with {method!r}; these are supported: {', '.join(names)}.")
    return _METHODS[method](config)


def _bitsandbytes(config: Config) -> Quantization:
    _require(config.get("load_in_4bit", config.get("_load_in_4bit")), "8-bit bitsandbytes")
    name = f"bitsandbytes-{config.get('bnb_4bit_quant_type', 'fp4')}"
    return Quantization(name, 4, 64, skipped=_parts(config.get("llm_int8_skip_modules", [])))


def _awq(config: Config) -> Quantization:
    version = str(config.get("version", config.get("format", "gemm"))).lower()
    _require(version == "gemm", f"AWQ's {version} layout")
    _require((bits := config.get("bits", 4)) == 4, f"{bits}-bit AWQ")
    return Quantization("awq", 4, _group_size(config), True, skipped=_parts(config.get("modules_to_not_convert", [])))


def _gptq(config: Config) -> Quantization:
    layout = config.get("checkpoint_format", config.get("format", "gptq"))
    _require(layout in ("gptq", "gptq_v2") and not config.get("is_marlin_format"), "GPTQ repacked for one kernel")
    _require((bits := config["bits"]) in (4, 8), f"{bits}-bit GPTQ")
    dynamic = config.get("dynamic", {})
    _require(all(pattern.startswith("-:") for pattern in dynamic), "GPTQ with other settings for some layers")
    skipped = (r"visual\.", r"\.mlp\.gate$", *(pattern[2:] for pattern in dynamic))
    return Quantization("gptq", bits, _group_size(config), True, skipped=skipped, zero_offset=int(layout == "gptq"))


def _fp8(config: Config) -> Quantization:
    rows, columns = config.get("weight_block_size", (1, None))
    skipped = _parts([*config.get("modules_to_not_convert", []), *config.get("ignored_layers", [])])
    return Quantization("fp8", 8, columns, skipped=skipped, block_rows=rows)


def _compressed_tensors(config: Config) -> Quantization:
    layout = config.get("format")
    plain = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
    _require(layout in plain, f"compressed-tensors' {layout} format")
    sparse = config.get("sparsity_config", {}).get("format", "dense") != "dense"
    _require(not sparse and not config.get("transform_config"), "compressed-tensors with sparsity or transforms")
    schemes = {
        (w.get("type", "int"), w["num_bits"], _group_size(w, None), tuple(w.get("block_structure", (1, None))))
        for w in (group["weights"] for group in config["config_groups"].values() if "weights" in group)
    }
    _require(len(schemes) == 1, "compressed-tensors with several schemes")
    [(kind, bits, group_size, (rows, columns))] = schemes
    _require((kind, bits) in (("float", 8), ("int", 8), ("int", 4)), f"compressed-tensors' {kind}{bits}")
    ignored = config.get("ignore", [])
    skipped = tuple(f"^(?:{name[3:]})" if name.startswith("re:") else f"^{re.escape(name)}$" for name in ignored)
    name = "fp8" if kind == "float" else "compressed-tensors"
    return Quantization(name, bits, columns or group_size, kind == "int", skipped=skipped, block_rows=rows)


_METHODS = {
    "bitsandbytes": _bitsandbytes,
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}


def _group_size(config: Config, default: int | None = 128) -> int | None:
    size = config.get("group_size", default)
    return size if size and size > 0 else None


def _parts(names: Iterable[str]) -> tuple[str, ...]:
    """Returns patterns for the names, each of which is a layer or a module that holds layers."""
    return tuple(rf"(^|\.){re.escape(name)}(\.|$)" for name in names)


def _require(supported: object, what: str) -> None:
    if not supported:
        raise SetupError(f"The checkpoint is quantized as {what}, which is not supported.")
