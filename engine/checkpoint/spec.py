"""`ModelSpec`: every size and switch of a model. Families differ only in these, so nothing else knows their names."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from engine.types import PoolingTask, Task

# What the numbers in a model's boxes count. A number is their value at the picture's far edge, whatever its size.
BoxUnits = float | Literal["processed_pixels", "original_pixels"]


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotary frequencies by `factor`: all of them, or with YaRN only the slow ones."""

    kind: Literal["linear", "yarn"]
    factor: float
    original_length: int
    attention_factor: float | None = None  # YaRN's; None derives it from `factor`
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    mlp_size: int
    layers: frozenset[int]  # the others have one MLP
    shared_mlp_size: int = 0  # of one more expert, which every token passes


@dataclass(frozen=True)
class LinearAttention:
    """Gated DeltaNet's sizes."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    layers: frozenset[int]  # the others attend

    def conv_channels(self, key_heads: int) -> int:
        """The width of the queries, keys and values of this many key heads."""
        return key_heads * (2 * self.key_size + self.value_heads // self.key_heads * self.value_size)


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
    rope_axes: tuple[int, ...]  # for each rotary frequency, whether it follows time (0), row (1) or column (2)
    trained_length: int
    tied_embeddings: bool
    qkv_bias: bool = True
    out_bias: bool = False
    qk_norm: bool = False
    rope_scaling: RopeScaling | None = None
    experts: Experts | None = None
    linear_attention: LinearAttention | None = None
    attention_gate: bool = False  # whether each head's output is multiplied by a sigmoid that `q_proj` also computes
    zero_centered_norms: bool = False  # whether norms multiply by 1 + weight
    mtp_head: bool = False  # whether the checkpoint's multi-token prediction head is in use

    @property
    def rotary_size(self) -> int:
        """How many of a head's channels rotate."""
        return 2 * len(self.rope_axes)

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def linear_attention_in(self, layer: int) -> LinearAttention | None:
        return self.linear_attention if self.linear_attention and layer in self.linear_attention.layers else None


class VisionNames(NamedTuple):
    """What a family calls the layers of a block's MLP, and of a merger."""

    up: tuple[str, ...] = ("fc1",)  # with two, the first is a gate
    down: str = "fc2"
    merger_norm: str = "ln_q"
    merger_up: str = "mlp.0"
    merger_down: str = "mlp.2"


class Colours(NamedTuple):
    """For each channel, on a scale from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class VideoSpec:
    """What a checkpoint's video processor says. A request and the server's flags overrule it."""

    DEFAULT_FPS: ClassVar[float] = 2

    sampler: Literal["qwen-vl-utils", "qwen2", "qwen3"]  # which library's rule picks the frames
    every_frame: bool
    fps: float | None  # None takes as many frames as `max_frames` allows
    num_frames: int | None  # if set, it replaces `fps`, `min_frames` and `max_frames`
    min_frames: int
    max_frames: int
    min_pixels: int
    max_pixels: int
    bounds_clip: bool  # whether the pixel limits apply to all frames together instead of to each frame
    max_tokens: int | None  # a further bound: on each frame if `bounds_clip`, and otherwise on the clip
    largest_frame: int  # in pixels
    colours: Colours
    resample: int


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
    min_pixels: int = 0  # this and the next five come from the processors' files
    max_pixels: int = 0
    pixel_mean: tuple[float, ...] = (0, 0, 0)
    pixel_std: tuple[float, ...] = (1, 1, 1)
    resample: int = 3  # Pillow's number for the filter
    video: VideoSpec | None = None  # without it, videos follow qwen-vl-utils
    names: VisionNames = VisionNames()  # noqa: RUF009 (immutable)
    rms_norm: bool = False  # or layer norm
    patch_bias: bool = False
    position_table_side: int = 0  # side of the square table of learned positions, which is resized to each image
    window_side: int = 0  # in tokens
    window_layers: frozenset[int] = frozenset()  # those that attend only within such windows
    deepstack_layers: tuple[int, ...] = ()  # the nth one's output is added to that of the decoder's nth layer
    # These two say how a video's timing is encoded. With neither, each pair of frames is one position after the last.
    positions_per_second: float | None = None
    timestamps: bool = False  # whether a timestamp is written as text before each pair of frames
    box_units: BoxUnits = 1000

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

    @property
    def largest_area(self) -> int:
        """The largest area of an image or a video frame, in pixels."""
        return max(self.max_pixels, self.video.largest_frame if self.video else 0)

    def within(self, pixels: int) -> "VisionSpec":
        """Returns a copy in which no image or frame has more than this many pixels."""
        video = self.video and replace(self.video, largest_frame=min(self.video.largest_frame, pixels))
        return replace(self, max_pixels=min(self.max_pixels, pixels), video=video)


@dataclass(frozen=True)
class Quantization:
    """How the matrices are stored, or how they are to be quantized as they load."""

    name: str  # as `--quantize` spells it
    bits: int
    group_size: int | None = None  # columns that share a scale; None for a whole row
    affine: bool = False  # whether a group has a zero point too
    at_load: bool = False
    skipped: tuple[str, ...] = ()  # patterns of layers that are not quantized; `stored_layers` overrides them
    zero_offset: int = 0  # what GPTQ subtracted from its zero points
    block_rows: int = 1  # rows that share a scale
    stored_layers: frozenset[str] | None = None  # the quantized layers other than experts, if the files were seen

    def skips(self, layer: str) -> bool:
        """Whether `layer` is unquantized. Both spellings are tried, as they vary with the version of transformers."""
        if self.stored_layers is not None and ".experts." not in layer:
            return layer not in self.stored_layers
        nested = (
            f"model.{layer}" if layer.startswith("visual.") else layer.replace("model.", "model.language_model.", 1)
        )
        return any(re.search(pattern, name) for pattern in self.skipped for name in (layer, nested))


@dataclass(frozen=True)
class GenerationDefaults:
    """Defaults for what a request leaves unset. The first five apply only if it leaves its temperature unset too."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    no_repeat_ngram_size: int = 0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    unapplied: tuple[str, ...] = ()  # the keys that ask for something that the engine does not do


@dataclass(frozen=True)
class Pooling:
    """How a retrieval model makes its output from the final hidden states."""

    task: PoolingTask  # embed and rerank read the last token's state, and token-embed every token's
    projection: str | None = None  # a linear layer over them. A reranker without one scores "yes" against "no".
    projection_size: int = 0
    projection_bias: bool = False
    around_query: tuple[str, str] = ("", "")  # for token-embed: the text before and after a query
    around_page: tuple[str, str] = ("", "")  # the same for a page's image
    plain_positions: bool = False  # whether image tokens are numbered like text, and not by row and column


@dataclass(frozen=True)
class ModelSpec:
    text: TextSpec
    vision: VisionSpec
    generation: GenerationDefaults
    image_token_id: int
    video_token_id: int
    eos_token_ids: frozenset[int]
    stored_itemsize: int = 2  # bytes per weight, according to the config
    quantization: Quantization | None = None
    adapters: tuple[str, ...] = ()  # the names by which requests choose them
    pooling: Pooling | None = None  # None for a model that generates text
    language_model_only: bool = False  # whether the vision encoder is left out

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def pooled_size(self) -> int:
        """The length of a pooling model's vectors. A reranker's score has one value."""
        own = self.pooling and self.pooling.projection_size
        return own or (1 if self.task == "rerank" else self.text.hidden_size)

    @property
    def feature_size(self) -> int:
        """The width of an image token's features: its embedding, and what each DeepStack layer adds."""
        return self.text.hidden_size * (1 + len(self.vision.deepstack_layers))
