"""The bytes of a rank's weights, from its spec alone."""

import math
from functools import lru_cache
from typing import NamedTuple

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD, LayerLayout, adaptable_layers, layers
from engine.checkpoint.spec import ModelSpec, Quantization, VisionSpec
from engine.parallel.plan import Slice, aligned

_FLOAT = 4
_LEAST_GROUP = 32
_NATIVE_ROW = 64  # the native kernels pad each row to a multiple of this many weights
# The layers that `engine.layers` fuses into one matmul, by the last parts of their names.
_FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
    *(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)


class Storage(NamedTuple):
    itemsize: int  # of norms and biases
    matrix_itemsize: int  # where they are not quantized
    copies_tied_head: bool = False
    gpu: bool = False


@lru_cache(maxsize=1024)  # advice tries many settings on the same slices
def rank_bytes(spec: ModelSpec, shard: Slice, rank: int, storage: Storage, prefix: str = "") -> int:
    """The bytes of this rank's part of the layers whose names begin with `prefix`."""
    text, total = spec.text, 0.0
    for layer in (layer for layer in layers(spec) if layer.name.startswith(prefix)):
        if layer.name == OUTPUT_HEAD and (spec.pooling or (text.tied_embeddings and not storage.copies_tied_head)):
            continue
        rows, columns = _own_shape(layer, spec, shard, storage.gpu)
        if layer.name.endswith((".q_norm", ".k_norm")):  # kept once for each head
            rows *= len(shard.heads if layer.name.endswith("q_norm") else shard.kv_heads)
        bias = rows * storage.itemsize if layer.bias and (rank == 0 or not layer.cut) else 0
        total += layer.copies * (rows * _row_bytes(layer, columns, spec.quantization, storage) + bias)
    return int(total)


@lru_cache(maxsize=1024)
def lora_slot_bytes(
    spec: ModelSpec, shard: Slice, channels: int, itemsize: int, gpu: bool, native: bool, prefix: str = ""
) -> int:
    """The bytes of this rank's LoRA slots, which together have `channels` for each layer: see `engine.layers.lora`."""
    matmuls: dict[object, list[tuple[int, int]]] = {}  # the shapes of each one's layers
    for name, layer in adaptable_layers(spec).items() if channels else ():
        if not name.startswith(prefix) or ("shared_expert" in name and not shard.shared_mlp):
            continue
        (block, _, last), (rows, columns) = name.rpartition("."), _own_shape(layer, spec, shard, gpu)
        if last == "q_proj" and spec.text.attention_gate:  # half of its rows are the gate's, in a matmul of their own
            matmuls[name] = [(rows := rows // 2, columns)]
        fused = next((names for names in _FUSED if last in names), last)
        matmuls.setdefault((block, fused), []).append((rows, columns))
    total, unit = 0, _NATIVE_ROW if native else 1
    for shapes in matmuls.values():
        height, width, depth = sum(rows for rows, _ in shapes), shapes[0][1], channels * len(shapes)
        total += (depth * -(-width // unit) + height * -(-depth // unit)) * unit * itemsize + depth * _FLOAT
    return total


def _own_shape(layer: LayerLayout, spec: ModelSpec, shard: Slice, gpu: bool) -> tuple[int, int]:
    """The rows and the columns of this rank's part of a layer."""
    text = spec.text
    wholes = {"heads": text.num_heads, "kv_heads": text.num_kv_heads, "vision_heads": spec.vision.num_heads}
    wholes["linear_heads"] = text.linear_attention.key_heads if text.linear_attention else 0
    shape = [layer.shape[0], math.prod(layer.shape[1:])]
    if layer.share:
        shape[layer.cut] = (
            shape[layer.cut] // wholes.get(layer.share, shape[layer.cut]) * len(getattr(shard, layer.share))
        )
    if layer.share == "vision_mlp" and gpu:
        shape[layer.cut] = aligned(shape[layer.cut])
    return shape[0], shape[1]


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
