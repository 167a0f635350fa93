"""Full attention within each of several images or windows, laid end to end."""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.contract import ImageAttention
from engine.kernels.transfer import upload
from engine.kernels.triton.launch import MIN_DOT, launch, next_power_of_2, wait_for_inputs
from engine.kernels.triton.softmax import Tiles, advance_softmax, base_2_scale, start_softmax
from engine.kernels.triton.tuning import tuned

_WINDOW = 64  # patches. Attention over sequences up to this long is tuned separately, as windows.
_FOR_FLOAT32 = (Tiles(32, 32, 4, 1),)
_FOR_WINDOWS = (Tiles(64, 64, 4, 1), Tiles(64, 32, 4, 2))
_FOR_IMAGES = (
    *(Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 3), Tiles(64, 128, 4, 2), Tiles(128, 32, 4, 3), Tiles(128, 64, 4, 3)),
    *(Tiles(128, 64, 8, 3), Tiles(128, 128, 8, 2), Tiles(128, 128, 8, 3), Tiles(256, 64, 8, 3)),
)


def images(lengths: list[int], device: torch.device) -> ImageAttention:
    windows = max(lengths) <= _WINDOW

    @cache
    def work(rows: int) -> Tensor:
        """[tiles, 3]: each tile's first query, and where its image starts and ends."""
        ends, tiles = np.cumsum(lengths), -(-np.array(lengths) // rows)
        starts = (ends - lengths).repeat(tiles)
        within = np.arange(tiles.sum()) - (tiles.cumsum() - tiles).repeat(tiles)
        return upload(np.stack([starts + within * rows, starts, ends.repeat(tiles)], 1).astype(np.int32), device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, heads, size = q.shape
        # A head of 80 is multiplied as 64 and 16 channels. Padding it to 128 would cost 60% more.
        main = max(MIN_DOT, 1 << (size.bit_length() - 1))
        rest = max(MIN_DOT, next_power_of_2(size - main)) if size > main else 0

        def run(tiles: Tiles) -> Tensor:
            out, listed = q.new_empty(q.shape), work(tiles.rows)
            launch(
                _image_attention_kernel, (len(listed), heads), q, k, v, out, listed, base_2_scale(size),
                q.stride(0), k.stride(0), v.stride(0), heads, size, main, rest, tiles.rows, tiles.keys,
                num_warps=tiles.warps, num_stages=tiles.stages,
            )  # fmt: skip
            return out

        candidates = _FOR_FLOAT32 if q.dtype == torch.float32 else _FOR_WINDOWS if windows else _FOR_IMAGES
        return tuned(f"{'windows' if windows else 'images'} {q.dtype} {heads}x{size}", candidates, run)

    return attend


@triton.jit
def _load(rows, present, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """Load COUNT channels from FIRST for each `present` row of `rows` [n, 1]. Channels past SIZE are zero."""
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    if present is not None:
        values = tl.load(rows + channels, present & (channels < SIZE), 0.0)
    elif FIRST + COUNT > SIZE:
        values = tl.load(rows + channels, channels < SIZE, 0.0)
    else:
        values = tl.load(rows + channels)
    return values


@triton.jit
def _attend_to_block(
    q, q_rest, keys, values, present, scale, best, total, out, out_rest,
    SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    scores = tl.dot(q, tl.trans(_load(keys, present, 0, MAIN, SIZE)), input_precision="ieee")
    if REST:
        scores = tl.dot(q_rest, tl.trans(_load(keys, present, MAIN, REST, SIZE)), scores, input_precision="ieee")
    if present is not None:
        scores = tl.where(tl.trans(present), scores, float("-inf"))
    weights, rescale, best, total = advance_softmax(scores, scale, best, total)
    weights = weights.to(q.dtype)
    out = tl.dot(weights, _load(values, present, 0, MAIN, SIZE), out * rescale, input_precision="ieee")
    if REST:
        out_rest = tl.dot(weights, _load(values, present, MAIN, REST, SIZE), out_rest * rescale, input_precision="ieee")
    return best, total, out, out_rest


@triton.jit
def _image_attention_kernel(
    queries, keys, values, result, work, scale,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each tile of queries and each head."""
    wait_for_inputs(PDL)
    work += 3 * tl.program_id(0)
    first, start, end, head = tl.load(work), tl.load(work + 1), tl.load(work + 2), tl.program_id(1) * SIZE
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    q = _load(queries + rows * Q_STRIDE + head, rows < end, 0, MAIN, SIZE)
    out = tl.zeros([ROWS, MAIN], tl.float32)
    q_rest, out_rest = q, out  # placeholders, unused if REST is 0
    if REST:
        q_rest = _load(queries + rows * Q_STRIDE + head, rows < end, MAIN, REST, SIZE)
        out_rest = tl.zeros([ROWS, REST], tl.float32)
    best, total = start_softmax(ROWS)

    block = tl.arange(0, KEYS)[:, None]
    keys += start.to(tl.int64) * K_STRIDE + head
    values += start.to(tl.int64) * V_STRIDE + head
    for _ in range((end - start) // KEYS):
        best, total, out, out_rest = _attend_to_block(
            q, q_rest, keys + block * K_STRIDE, values + block * V_STRIDE, None,
            scale, best, total, out, out_rest, SIZE, MAIN, REST,
        )  # fmt: skip
        keys += KEYS * K_STRIDE
        values += KEYS * V_STRIDE
    if (end - start) % KEYS:
        best, total, out, out_rest = _attend_to_block(
            q, q_rest, keys + block * K_STRIDE, values + block * V_STRIDE, block < (end - start) % KEYS,
            scale, best, total, out, out_rest, SIZE, MAIN, REST,
        )  # fmt: skip

    result += rows * (HEADS * SIZE) + head
    channels = tl.arange(0, MAIN)[None, :]
    tl.store(result + channels, (out / total[:, None]).to(q.dtype), (rows < end) & (channels < SIZE))
    if REST:
        others = MAIN + tl.arange(0, REST)[None, :]
        tl.store(result + others, (out_rest / total[:, None]).to(q.dtype), (rows < end) & (others < SIZE))
