"""The bytes of a rank's weights, from its spec alone."""

import math
from functools import lru_cache
from typing import NamedTuple

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD, LayerLayout, layers
from engine.checkpoint.spec import ModelSpec, Quantization, VisionSpec
from engine.parallel.plan import Slice, aligned

_FLOAT = 4
_LEAST_GROUP = 32


class Storage(NamedTuple):
    itemsize: int  # of norms and biases
    matrix_itemsize: int  # where they are not quantized
    copies_tied_head: bool = False
    gpu: bool = False


@lru_cache(maxsize=1024)  # advice tries many settings on the same slices
def rank_bytes(spec: ModelSpec, shard: Slice, rank: int, storage: Storage, prefix: str = "") -> int:
    """The bytes of this rank's part of the layers whose names begin with `prefix`."""
    text, total = spec.text, 0.0
    wholes = {"heads": text.num_heads, "kv_heads": text.num_kv_heads, "vision_heads": spec.vision.num_heads}
    wholes["linear_heads"] = text.linear_attention.key_heads if text.linear_attention else 0
    for layer in (layer for layer in layers(spec) if layer.name.startswith(prefix)):
        if layer.name == OUTPUT_HEAD and (spec.pooling or (text.tied_embeddings and not storage.copies_tied_head)):
            continue
        shape = [layer.shape[0], math.prod(layer.shape[1:])]
        if layer.share:
            shape[layer.cut] = (
                shape[layer.cut] // wholes.get(layer.share, shape[layer.cut]) * len(getattr(shard, layer.share))
            )
        if layer.share == "vision_mlp" and storage.gpu:
            shape[layer.cut] = aligned(shape[layer.cut])
        rows, columns = shape
        if layer.name.endswith((".q_norm", ".k_norm")):  # kept once for each head
            rows *= len(shard.heads if layer.name.endswith("q_norm") else shard.kv_heads)
        bias = rows * storage.itemsize if layer.bias and (rank == 0 or not layer.cut) else 0
        total += layer.copies * (rows * _row_bytes(layer, columns, spec.quantization, storage) + bias)
    return int(total)


def picture_embedding_bytes(vision: VisionSpec, itemsize: int) -> int:
    """The patch embedding summed over frames, which each encoder keeps beside the checkpoint's own."""
    return vision.hidden_size * (3 * vision.patch_size**2 + vision.patch_bias) * itemsize


def _row_bytes(layer: LayerLayout, columns: int, how: Quantization | None, storage: Storage) -> float:
    if layer.kind == "table":
        return columns * (_FLOAT if layer.float32 else storage.itemsize)
    rounded = layer.kind == "matrix" or (how and how.name == "int8" and layer.name == OUTPUT_HEAD)
    rounded = rounded or (how and layer.name in (how.stored_layers or ()))
    if not (how and rounded and columns and layer.name != EMBEDDING) or how.skips(layer.name.format(0)):
        return columns * storage.matrix_itemsize
    group = how.group_size or columns
    if how.name.startswith("bitsandbytes") and (group := math.gcd(group, layer.shape[1])) < _LEAST_GROUP // 2:
        return columns * storage.itemsize  # see `engine.kernels.torch.packed.pack`
    return columns * how.bits / 8 + math.ceil(columns / group) * _FLOAT * (1 if storage.gpu else 1 + how.affine)
