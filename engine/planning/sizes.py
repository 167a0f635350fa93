"""The bytes that one rank holds. The tests compare each figure with what the model really allocates."""

from typing import NamedTuple

from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.parallel.plan import Slice
from engine.types import SPECULATIVE_ROWS

_FLOAT = 4


class LargestStep(NamedTuple):
    """The most that the scheduler can ask of one step."""

    image_tokens: int
    prefill_tokens: int
    sequences: int


class Peaks(NamedTuple):
    """The activations that are alive at once in each part of a step. The parts do not overlap."""

    vision: int
    prefill: int
    sampling: int


def largest_step(config: EngineConfig, spec: ModelSpec) -> LargestStep:
    length = config.max_input_tokens or config.wanted_length(spec)
    largest_image = min(spec.vision.max_pixels // spec.vision.token_side**2, length)
    prefill = min(config.max_batch_prefill_tokens, config.wanted_length(spec) * config.max_batch_size)
    drafts = SPECULATIVE_ROWS if config.speculate else 0  # each has a row of logits, like a sequence
    return LargestStep(max(largest_image, prefill), prefill, config.max_batch_size + drafts)


def kv_bytes_per_token(spec: ModelSpec, kv_heads: int, itemsize: int) -> int:
    return 2 * spec.text.num_layers * kv_heads * spec.text.head_size * itemsize


def feature_bytes(spec: ModelSpec, step: LargestStep, itemsize: int) -> int:
    return step.image_tokens * spec.feature_size * itemsize


def image_cache_bytes(config: EngineConfig, spec: ModelSpec, itemsize: int) -> int:
    return config.max_cached_image_tokens * spec.feature_size * itemsize


def step_peaks(spec: ModelSpec, mine: Slice, rank: int, step: LargestStep, itemsize: int) -> Peaks:
    text, vision, size = spec.text, spec.vision, itemsize
    features = feature_bytes(spec, step, size)

    # Bytes for each patch. The pixels pass through float32, and so does the rotation of queries and keys.
    width, attention = vision.hidden_size, len(mine.vision_heads) * vision.head_size
    frames = vision.temporal_patch_size
    pixels = 3 * vision.patch_size**2 * max(1 + _FLOAT + frames * size, 2 * frames * size)
    channels = (len(vision.names.up) + 1) * len(mine.vision_mlp)
    branch = max(width * size + attention * (5 * size + 2 * _FLOAT), channels * size, 2 * width * size)
    merger = (vision.merged_size + len(mine.merger) + max(len(mine.merger), text.hidden_size)) * size
    per_patch = max(
        pixels, width * size + 2 * vision.head_size * _FLOAT + max(branch, merger // vision.patches_per_token)
    )
    deep = step.image_tokens * (spec.feature_size - text.hidden_size) * size  # kept until the pass ends
    encode = step.image_tokens * vision.patches_per_token * per_patch + deep

    # Bytes for each token: the residual, the layer's input and a norm, beside the MLP's channels.
    tokens = step.prefill_tokens + step.sequences - 1
    branch = max(3 * len(mine.mlp), (len(mine.heads) + 2 * len(mine.kv_heads)) * text.head_size * 2)
    prefill = tokens * ((3 * text.hidden_size + branch) * size + 2 * text.head_size * _FLOAT)

    # Rank 0 holds whole rows of logits, and several float32 copies of them if every request uses top-p.
    per_sequence = text.vocab_size * (size + 5 * _FLOAT + 1) if rank == 0 else 2 * len(mine.vocab) * size
    sampling = step.sequences * per_sequence + tokens * text.hidden_size * size
    return Peaks(encode, features + prefill, features + sampling)
