"""`ModelSpec`: a checkpoint's config files, interpreted once. Nothing else reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.checkpoint.files import read_json
from engine.errors import SetupError

Config = dict[str, Any]


@dataclass(frozen=True)
class TextSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    rope_theta: float
    rope_sections: tuple[int, ...]  # how many rotary frequencies follow time, row and column
    trained_length: int
    tied_embeddings: bool

    @property
    def layer_matrix_parameters(self) -> int:
        """Those of all the layers' attention and MLP matrices."""
        widths = 2 * self.hidden_size + 2 * self.num_kv_heads * self.head_size + 3 * self.mlp_size
        return self.num_layers * self.hidden_size * widths


@dataclass(frozen=True)
class VisionSpec:
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    activation: str
    rope_theta: float
    patch_size: int
    merge_size: int
    temporal_patch_size: int
    min_pixels: int
    max_pixels: int
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def merged_size(self) -> int:
        """The width of one token's patches, side by side."""
        return self.hidden_size * self.patches_per_token

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size


@dataclass(frozen=True)
class GenerationDefaults:
    """How to sample when a request leaves its temperature unset."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class ModelSpec:
    text: TextSpec
    vision: VisionSpec
    generation: GenerationDefaults
    image_token_id: int
    video_token_id: int
    eos_token_ids: frozenset[int]
    stored_itemsize: int = 2  # of the weights, by the config's word


def read_spec(folder: Path) -> ModelSpec:
    config = _without_nulls(read_json(folder / "config.json"))
    if config.get("model_type") != "qwen2_vl":
        raise SetupError(f"The checkpoint's model_type is {config.get('model_type')!r}; only 'qwen2_vl' is supported.")
    if "quantization_config" in config:
        raise SetupError("The checkpoint is quantized; only unquantized weights are supported.")
    text = config.get("text_config", config)  # beside a nested config, top-level sizes are stale
    generation = _without_nulls(read_json(folder / "generation_config.json", required=False))
    eos = generation.get("eos_token_id", text.get("eos_token_id", config.get("eos_token_id", [])))
    tied = bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    try:
        return ModelSpec(
            text=_text_spec(text, tied),
            vision=_vision_spec(config.get("vision_config", {}), _read_image_config(folder)),
            generation=_generation_defaults(generation),
            image_token_id=config.get("image_token_id", 151655),
            video_token_id=config.get("video_token_id", 151656),
            eos_token_ids=frozenset(eos if isinstance(eos, list) else [eos]),
            stored_itemsize=4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2,
        )
    except KeyError as key:
        raise SetupError(f"{folder / 'config.json'} does not give {key}.") from None


# Where a key is absent, the defaults below are those of transformers.


def _text_spec(config: Config, tied: bool) -> TextSpec:
    rope = config.get("rope_scaling") or config.get("rope_parameters", {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "mrope"):
        raise SetupError(f"The checkpoint's rotary embedding is of type {rope_type!r}, which is not supported.")
    if config.get("use_sliding_window") and config.get("max_window_layers", 80) < config["num_hidden_layers"]:
        raise SetupError("The checkpoint turns on sliding-window attention, which is not supported.")
    if config.get("hidden_act", "silu") != "silu":
        raise SetupError(f"The text model's activation {config['hidden_act']!r} is not supported.")
    spec = TextSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        norm_eps=config.get("rms_norm_eps", 1e-5),
        rope_theta=rope.get("rope_theta", config.get("rope_theta", 1e6)),
        rope_sections=tuple(rope.get("mrope_section", (16, 24, 24))),
        trained_length=config.get("max_position_embeddings", 32768),
        tied_embeddings=tied,
    )
    if len(spec.rope_sections) != 3 or 2 * sum(spec.rope_sections) != spec.head_size:
        raise SetupError(
            f"mrope_section {list(spec.rope_sections)} must be three numbers that add up to "
            f"half the head size of {spec.head_size}."
        )
    return spec


def _vision_spec(config: Config, images: Config) -> VisionSpec:
    size = images.get("size", {})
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
        min_pixels=images.get("min_pixels", size.get("shortest_edge", size.get("min_pixels", 56 * 56))),
        max_pixels=images.get("max_pixels", size.get("longest_edge", size.get("max_pixels", 28 * 28 * 1280))),
        pixel_mean=tuple(images.get("image_mean", (0.48145466, 0.4578275, 0.40821073))),
        pixel_std=tuple(images.get("image_std", (0.26862954, 0.26130258, 0.27577711))),
    )


def _read_image_config(folder: Path) -> Config:
    nested = read_json(folder / "processor_config.json", required=False).get("image_processor")
    return _without_nulls(nested or read_json(folder / "preprocessor_config.json"))


def _generation_defaults(config: Config) -> GenerationDefaults:
    return GenerationDefaults(
        temperature=config.get("temperature", 1.0) if config.get("do_sample") else 0.0,
        top_p=config.get("top_p", 1.0),
        top_k=config.get("top_k", 50),
        repetition_penalty=config.get("repetition_penalty", 1.0),
    )


def _without_nulls(config: Config) -> Config:
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in config.items() if v is not None}
