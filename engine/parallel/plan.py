"""`ShardPlan`: the explicit ranges that each rank owns. No layer divides by the number of ranks."""

from dataclasses import dataclass

from engine.checkpoint.spec import ModelSpec, TextSpec
from engine.errors import SetupError

CHANNEL_UNIT = 128  # keeps quantization groups whole, and matrix sizes aligned


@dataclass(frozen=True)
class Slice:
    """One rank's share. Its ranges of channels, vision heads and linear attention heads may be empty."""

    heads: range
    kv_heads: range
    mlp: range
    vocab: range
    vision_heads: range
    vision_mlp: range
    merger: range
    expert_mlp: range  # the same channels of every expert
    shared_mlp: range
    linear_heads: range  # key heads


ShardPlan = tuple[Slice, ...]  # by rank


def plan_shards(spec: ModelSpec, num_shard: int) -> ShardPlan:
    text, vision = spec.text, spec.vision
    if not 1 <= num_shard <= text.num_heads:
        raise SetupError(f"--num-shard is {num_shard}, but must be from 1 to the model's {text.num_heads} query heads.")
    heads, kv_heads = zip(*_split_heads(text, num_shard), strict=True)
    vocab_unit = CHANNEL_UNIT if text.vocab_size >= CHANNEL_UNIT * num_shard else 1
    columns = (
        heads,
        kv_heads,
        _split(range(text.mlp_size), num_shard, CHANNEL_UNIT),
        _split(range(text.vocab_size), num_shard, vocab_unit),
        _split(range(vision.num_heads), num_shard),
        _split(range(vision.mlp_size), num_shard, CHANNEL_UNIT),
        _split(range(vision.merged_size), num_shard, CHANNEL_UNIT),
        _split(range(text.experts.mlp_size if text.experts else 0), num_shard, CHANNEL_UNIT),
        _split(range(text.experts.shared_mlp_size if text.experts else 0), num_shard, CHANNEL_UNIT),
        _split(range(text.linear_attention.key_heads if text.linear_attention else 0), num_shard),
    )
    return tuple(Slice(*ranges) for ranges in zip(*columns, strict=True))


def scaled(part: range, factor: int, offset: int = 0) -> range:
    """Convert a range of heads to the range of their channels."""
    return range(offset + part.start * factor, offset + part.stop * factor)


def aligned(channels: int) -> int:
    """The size after a GPU's zero padding. Loads are slow unless it is a multiple of 16; Qwen2.5-VL has 3,420."""
    return -(-channels // 64) * 64 if channels % 16 else channels


def _split_heads(text: TextSpec, num_shard: int) -> list[tuple[range, range]]:
    """Query and KV heads by rank. A rank has whole KV groups, or part of one group and a copy of its KV head."""
    group_size = text.num_heads // text.num_kv_heads
    if num_shard <= text.num_kv_heads:
        return [(scaled(kv, group_size), kv) for kv in _split(range(text.num_kv_heads), num_shard)]
    split = []
    for kv_head, ranks in enumerate(_split(range(num_shard), text.num_kv_heads)):
        kv = range(kv_head, kv_head + 1)
        split += [(heads, kv) for heads in _split(scaled(kv, group_size), len(ranks))]
    return split


def _split(whole: range, parts: int, unit: int = 1) -> list[range]:
    """Split into consecutive ranges, as evenly as whole units allow, with the larger ones first."""
    each, extra = divmod(-(-len(whole) // unit), parts)
    cuts = [(i * each + min(i, extra)) * unit for i in range(parts + 1)]
    return [whole[cuts[i] : cuts[i + 1]] for i in range(parts)]
