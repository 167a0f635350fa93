"""The bytes that one rank holds. The tests compare each figure with what the model really allocates."""

from typing import NamedTuple

from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.layers.cache import bytes_per_sequence, bytes_per_token, cache_specs
from engine.parallel.plan import Slice
from engine.types import SPECULATIVE_ROWS, pages_for

_FLOAT = _INTEGER = 4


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
    largest_image = min(spec.vision.largest_area // spec.vision.token_side**2, length)
    prefill = min(config.max_batch_prefill_tokens, config.wanted_length(spec) * config.max_batch_size)
    drafts = SPECULATIVE_ROWS if config.speculate else 0  # each has a row of logits, like a sequence
    image_tokens = 0 if spec.language_model_only else max(largest_image, prefill)
    return LargestStep(image_tokens, prefill, config.max_batch_size + drafts)


def kv_bytes_per_token(spec: ModelSpec, shard: Slice, itemsize: int) -> int:
    return bytes_per_token(cache_specs(spec.text, shard), itemsize)


def bytes_per_state(spec: ModelSpec, shard: Slice) -> int:
    """The recurrent state of one sequence, draft token or snapshot, over all layers."""
    return bytes_per_sequence(cache_specs(spec.text, shard))


def table_bytes(config: EngineConfig, spec: ModelSpec) -> int:
    """The page table, and the token history that the penalties use."""
    length = max(config.wanted_length(spec), config.max_batch_prefill_tokens)
    return (config.max_batch_size + 1) * (length + pages_for(length, config.page_size)) * _INTEGER


def feature_bytes(spec: ModelSpec, step: LargestStep, itemsize: int) -> int:
    return step.image_tokens * spec.feature_size * itemsize


def image_cache_bytes(config: EngineConfig, spec: ModelSpec, itemsize: int) -> int:
    return 0 if spec.language_model_only else config.max_cached_image_tokens * spec.feature_size * itemsize


def step_peaks(spec: ModelSpec, shard: Slice, rank: int, step: LargestStep, itemsize: int, gpu: bool = True) -> Peaks:
    """With `gpu` this assumes the fused kernels. Otherwise it assumes plain torch, which needs more memory."""
    features = feature_bytes(spec, step, itemsize)
    # Rank 0 holds whole rows of logits, and float32 copies of them for log-probabilities, or to sort them for top-p.
    copies = 2 * _FLOAT if gpu else 5 * _FLOAT + 1
    per_sequence = spec.text.vocab_size * (itemsize + copies) if rank == 0 else 2 * len(shard.vocab) * itemsize
    per_sequence *= not spec.pooling
    prefill = _prefill_peak(spec, shard, step.prefill_tokens + step.sequences - 1, itemsize, gpu)
    encode = _vision_peak(spec, shard, step.image_tokens, itemsize, gpu)
    return Peaks(encode, features + prefill, features + step.sequences * per_sequence)


def _vision_peak(spec: ModelSpec, shard: Slice, tokens: int, size: int, gpu: bool) -> int:
    text, vision = spec.text, spec.vision
    # These sizes are per patch. The residual, the block's input and the rotation are alive during every branch.
    width, heads, channels = vision.hidden_size, len(shard.vision_heads) * vision.head_size, len(shard.vision_mlp)
    attention = (width + 6 * heads) * size if gpu else width * size + heads * (5 * size + 4 * _FLOAT)
    up, in_place = len(vision.names.up) * channels, gpu and vision.activation == "quick_gelu"
    mlp = max(2 * width + up, up + (0 if in_place else channels)) * size
    merger = (vision.merged_size + len(shard.merger) + max(len(shard.merger), text.hidden_size)) * size
    block = 2 * width * size + 2 * vision.head_size * _FLOAT + max(attention, mlp, merger // vision.patches_per_token)
    pixels = 3 * vision.temporal_patch_size * vision.patch_size**2 * (_FLOAT + size)
    deep = tokens * (spec.feature_size - text.hidden_size) * size  # kept until the pass ends
    return tokens * vision.patches_per_token * max(pixels, block) + deep


def _prefill_peak(spec: ModelSpec, shard: Slice, tokens: int, size: int, gpu: bool) -> int:
    text, experts = spec.text, spec.text.experts
    # These sizes are per token. The residual, the layer's input and a norm are alive during every branch.
    qkv = (len(shard.heads) + 2 * len(shard.kv_heads)) * text.head_size
    channels = len(shard.mlp) if not experts or len(experts.layers) < text.num_layers else 0
    branch, widest = max(3 * channels, 2 * qkv), max(2 * channels, qkv)
    if linear := text.linear_attention:
        convolved = linear.conv_channels(len(shard.linear_heads))
        values = convolved - 2 * len(shard.linear_heads) * linear.key_size
        branch, widest = max(branch, 2 * convolved + 3 * values), max(widest, convolved + values)
    if experts and gpu:  # the fused kernel computes all of a token's experts at once
        width = len(shard.expert_mlp)
        branch = max(branch, experts.per_token * max(3 * width, width + text.hidden_size) + text.hidden_size)
    dequantized = widest * text.hidden_size * size if gpu and spec.quantization else 0  # for cuBLAS
    return tokens * ((3 * text.hidden_size + branch) * size + 2 * text.rotary_size * _FLOAT) + dequantized
