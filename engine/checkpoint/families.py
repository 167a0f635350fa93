"""From a checkpoint's config files to its `ModelSpec`. Where a key is absent, the default is that of transformers."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.checkpoint.files import read_json
from engine.checkpoint.generation import read_generation
from engine.checkpoint.overrides import with_hf_overrides
from engine.checkpoint.pooling import TaskSetting, read_pooling
from engine.checkpoint.processors import with_processors
from engine.checkpoint.quant.config import read_quantization
from engine.checkpoint.spec import Experts, LinearAttention, ModelSpec, RopeScaling, TextSpec, VisionNames, VisionSpec
from engine.errors import SetupError

Config = dict[str, Any]

# What Qwen's embedding and reranking code uses, whatever the files say.
_RETRIEVAL_PIXELS = (4 * 32 * 32, 1800 * 32 * 32)


def read_spec(
    folder: Path,
    pixel_limits: tuple[int, int] | None = None,
    overrides: Config | None = None,
    task: TaskSetting = "auto",
    tensor_names: Callable[[], list[str]] = list,
    template: str | None = None,
) -> ModelSpec:
    """`pixel_limits` (for images) and `template` replace the checkpoint's own, and `overrides` keys of its config."""
    if not (folder / "config.json").exists() and (adapter := read_json(folder / "adapter_config.json", required=False)):
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise SetupError(
            f"{folder} is an adapter, not a model: give {base} as --model-id, and this in --lora-adapters."
        )
    config = _without_nulls(with_hf_overrides(read_json(folder / "config.json"), overrides or {}))
    pooling = read_pooling(folder, config, task, tensor_names)
    if config.get("model_type") == "colqwen2":
        config = config | {"model_type": "qwen2_vl"} | config.get("vlm_config", {})
    if (family := config.get("model_type")) not in (names := list(_FAMILIES)):
        known = " That is Qwen4's architecture, which is not supported yet." * str(family).startswith("qwen4")
        raise SetupError(f"The checkpoint's model_type is {family!r}.{known} These are supported: {', '.join(names)}.")
    text = config.get("text_config", config)  # if there is a nested config, the top-level sizes are stale
    if _rope_scaling(_rope(config), 1) and not _rope_scaling(_rope(text), 1):
        raise SetupError("The config's rope_scaling is beside its text_config, where it has no effect. Move it inside.")
    # transformers saves an MoE model's text config as tied, whether it is or not.
    tied = bool(config.get("tie_word_embeddings") or (text.get("tie_word_embeddings") and "moe" not in family))
    quantization = config.get("quantization_config") or text.get("quantization_config")
    if pooling and pooling.task != "token-embed" and family.startswith("qwen3"):
        pixel_limits = pixel_limits or _RETRIEVAL_PIXELS
    read_text, read_vision = _FAMILIES[family]
    try:
        generation, ends = read_generation(folder, config, text["vocab_size"], template)
        spec = ModelSpec(
            text=read_text(text, tied),
            vision=with_processors(read_vision(config.get("vision_config", {})), folder, pixel_limits),
            generation=generation,
            image_token_id=config.get("image_token_id", 151655),
            video_token_id=config.get("video_token_id", 151656),
            eos_token_ids=ends,
            stored_itemsize=4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2,
            quantization=read_quantization(quantization) if quantization else None,
            pooling=pooling,
        )
    except KeyError as key:
        raise SetupError(f"{folder / 'config.json'} does not give {key}.") from None
    if len(spec.vision.deepstack_layers) >= spec.text.num_layers:
        raise SetupError("The config's deepstack_visual_indexes must be fewer than the text model's layers.")
    return spec


def _qwen2_text(config: Config, tied: bool, rotary_share: float = 1) -> TextSpec:
    by_depth = config.get("max_window_layers", 80) < config["num_hidden_layers"]
    sliding = "sliding_attention" in config["layer_types"] if "layer_types" in config else by_depth
    if config.get("use_sliding_window") and sliding:
        raise SetupError("The config's use_sliding_window turns on sliding-window attention, which is not supported.")
    if config.get("hidden_act", "silu") != "silu":
        raise SetupError(f"The text model's activation {config['hidden_act']!r} is not supported.")
    rope, length = _rope(config), config.get("max_position_embeddings", 32768)
    if original := config.get("original_max_position_embeddings"):  # in transformers it overrules the one inside
        rope["original_max_position_embeddings"] = original
    head_size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    sections = rope.get("mrope_section", [16, 24, 24])
    turning = int(head_size * rotary_share)
    if len(sections) != 3 or 2 * sum(sections) != turning:
        raise SetupError(
            f"mrope_section {sections} must be three numbers that add up to half of a head's {turning} rotary channels."
        )
    spec = TextSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_size=head_size,
        norm_eps=config.get("rms_norm_eps", 1e-5),
        rope_theta=rope.get("rope_theta") or config.get("rope_theta", 1e6),
        rope_axes=tuple(axis for axis, count in enumerate(sections) for _ in range(count)),
        trained_length=length,
        tied_embeddings=tied,
    )
    return with_rope_scaling(spec, scaling) if (scaling := _rope_scaling(rope, length)) else spec


def _qwen3_text(config: Config, tied: bool, rotary_share: float = 1) -> TextSpec:
    rope = {"mrope_section": [24, 20, 20]} | _rope(config)
    defaults = {"rms_norm_eps": 1e-6, "rope_theta": 5e5, "max_position_embeddings": 128000}
    spec, sections = _qwen2_text(defaults | config | {"rope_scaling": rope}, tied, rotary_share), rope["mrope_section"]
    interleaved = tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(len(spec.rope_axes)))
    bias = config.get("attention_bias", False)
    return replace(spec, rope_axes=interleaved, qkv_bias=bias, out_bias=bias, qk_norm=True)


def _qwen3_dense_text(config: Config, tied: bool) -> TextSpec:
    return _qwen3_text({"head_dim": 128} | config, tied)


def _qwen3_moe_text(config: Config, tied: bool) -> TextSpec:
    spec, step = _qwen3_text(config, tied), config.get("decoder_sparse_step", 1)
    layers = frozenset(range(step - 1, spec.num_layers, step)).difference(config.get("mlp_only_layers", []))
    count = config.get("num_local_experts") or config["num_experts"]
    return replace(spec, experts=Experts(count, config["num_experts_per_tok"], config["moe_intermediate_size"], layers))


def _qwen3_5_text(config: Config, tied: bool) -> TextSpec:
    rope: Config = {"mrope_section": [11, 11, 10]} | _rope(config)
    rotary_share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor", 0.25)
    defaults = {"head_dim": 256, "rope_theta": 1e4, "max_position_embeddings": 32768}
    spec = _qwen3_text(defaults | config | {"rope_scaling": rope}, tied, rotary_share)
    if (gate := config.get("output_gate_type", "silu")) not in ("silu", "swish"):
        raise SetupError(f"The linear attention's output_gate_type {gate!r} is not supported.")
    linear = LinearAttention(
        key_heads=config.get("linear_num_key_heads", 16),
        value_heads=config.get("linear_num_value_heads", 32),
        key_size=config.get("linear_key_head_dim", 128),
        value_size=config.get("linear_value_head_dim", 128),
        conv_width=config.get("linear_conv_kernel_dim", 4),
        layers=_linear_layers(config, spec.num_layers),
    )
    if linear.value_heads % linear.key_heads:
        raise SetupError("The config's linear_num_value_heads must be a multiple of its linear_num_key_heads.")
    return replace(
        spec, linear_attention=linear if linear.layers else None, attention_gate=True, zero_centered_norms=True
    )


def _qwen3_5_moe_text(config: Config, tied: bool) -> TextSpec:
    spec = _qwen3_5_text(config | {"intermediate_size": 0}, tied)
    count, per_token, mlp_size = config["num_experts"], config["num_experts_per_tok"], config["moe_intermediate_size"]
    layers, shared = frozenset(range(spec.num_layers)), config["shared_expert_intermediate_size"]
    return replace(spec, experts=Experts(count, per_token, mlp_size, layers, shared))


def _linear_layers(config: Config, depth: int) -> frozenset[int]:
    linear, full, interval = "linear_attention", "full_attention", config.get("full_attention_interval", 4)
    kinds = config.get("layer_types") or [linear if (i + 1) % interval else full for i in range(depth)]
    if len(kinds) != depth or full not in kinds or not set(kinds) <= {linear, full}:
        raise SetupError(
            f"The config's layer_types must say {linear} or {full} for each of its {depth} layers, "
            f"and {full} for at least one."
        )
    return frozenset(i for i, kind in enumerate(kinds) if kind == linear)


def _rope(config: Config) -> Config:
    return config.get("rope_parameters", {}) | config.get("rope_scaling", {})  # users add the second by hand


def _rope_scaling(rope: Config, length: int) -> RopeScaling | None:
    # The model cards say to set `type`, and saving a model leaves a `rope_type` of "default" beside it.
    kinds = {rope[key] for key in ("rope_type", "type") if key in rope} - {"default", "mrope"}
    if not kinds:
        return None
    if kinds not in ({"yarn"}, {"linear"}):
        raise SetupError(
            f"The checkpoint's rotary scaling is {' and '.join(sorted(kinds))}; yarn or linear would work."
        )
    original = rope.get("original_max_position_embeddings", length)
    scaling = RopeScaling(kinds.pop(), rope.get("factor", length / original), original)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (1 + 0.1 * rope[key] * math.log(max(1, scaling.factor)) for key in ("mscale", "mscale_all_dim"))
        scaling = replace(scaling, attention_factor=above / below)
    given = ("attention_factor", "beta_fast", "beta_slow", "truncate")
    return replace(scaling, **{key: rope[key] for key in given if key in rope})


def with_rope_scaling(text: TextSpec, scaling: RopeScaling) -> TextSpec:
    length = max(text.trained_length, int(scaling.original_length * scaling.factor))
    return replace(text, rope_scaling=scaling, trained_length=length)


def _qwen2_vision(config: Config) -> VisionSpec:
    hidden_size = config.get("embed_dim", 1280)
    return VisionSpec(
        hidden_size=hidden_size,
        mlp_size=int(hidden_size * config.get("mlp_ratio", 4)),
        num_layers=config.get("depth", 32),
        num_heads=config.get("num_heads", 16),
        activation=config.get("hidden_act", "quick_gelu"),
        rope_theta=config.get("rope_parameters", {}).get("rope_theta", 1e4),
        patch_size=config.get("patch_size", 14),
        merge_size=config.get("spatial_merge_size", 2),
        temporal_patch_size=config.get("temporal_patch_size", 2),
    )


def _qwen2_5_vision(config: Config) -> VisionSpec:
    spec = _qwen2_vision({"hidden_act": "silu"} | config)
    return replace(
        spec,
        hidden_size=config["hidden_size"],
        mlp_size=config.get("intermediate_size", 3420),
        names=VisionNames(up=("gate_proj", "up_proj"), down="down_proj"),
        rms_norm=True,
        window_side=config.get("window_size", 112) // spec.token_side,
        window_layers=frozenset(range(spec.num_layers)).difference(
            config.get("fullatt_block_indexes", (7, 15, 23, 31))
        ),
        positions_per_second=config.get("tokens_per_second", 4),
        box_units="processed_pixels",
    )


def _qwen3_vision(config: Config) -> VisionSpec:
    return replace(
        _qwen2_vision({"hidden_act": "gelu_pytorch_tanh", "depth": 27, "patch_size": 16} | config),
        hidden_size=config.get("hidden_size", 1152),
        mlp_size=config.get("intermediate_size", 4304),
        names=VisionNames(("linear_fc1",), "linear_fc2", "norm", "linear_fc1", "linear_fc2"),
        patch_bias=True,
        position_table_side=math.isqrt(config.get("num_position_embeddings", 2304)),
        deepstack_layers=tuple(config.get("deepstack_visual_indexes", (8, 16, 24))),
        timestamps=True,
    )


def _qwen3_5_vision(config: Config) -> VisionSpec:
    return replace(_qwen3_vision(config), deepstack_layers=())


_FAMILIES: dict[str, tuple[Callable[[Config, bool], TextSpec], Callable[[Config], VisionSpec]]] = {
    "qwen2_vl": (_qwen2_text, _qwen2_vision),
    "qwen2_5_vl": (_qwen2_text, _qwen2_5_vision),
    "qwen3_vl": (_qwen3_dense_text, _qwen3_vision),
    "qwen3_vl_moe": (_qwen3_moe_text, _qwen3_vision),
    "qwen3_5": (_qwen3_5_text, _qwen3_5_vision),
    "qwen3_5_moe": (_qwen3_5_moe_text, _qwen3_5_vision),
}


def _without_nulls(config: Config) -> Config:
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in config.items() if v is not None}
