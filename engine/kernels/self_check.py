"""Checks a kernel against plain torch in float32 on the CPU, using a small input with this rank's shapes."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from engine.checkpoint.quant.weight import QuantizedWeight, QuantType
from engine.kernels.contract import SAMPLING_ROW, DeltaWeights, HeadNorm, Kernels, PagedLayout, StateLayout
from engine.types import CONTINUED, DISCARDED, FRESH, pages_for

# Several times the rounding of each dtype. A misplaced key or position is off by far more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Mismatch(Exception):
    pass


class DeltaShapes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int = 4


class Shapes(NamedTuple):
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vision_heads: int
    vision_head_size: int
    page_size: int
    cache_dtype: torch.dtype | None = None  # set only if the KV cache has a smaller dtype than the activations
    rotary_size: int | None = None  # how many of a head's channels rotate, if not all
    delta: DeltaShapes | None = None  # set only if the model has Gated DeltaNet layers


def check_kernel(role: str, kernel: Any, plain: Any, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `Mismatch`, or whatever the kernel raises."""
    actual = TRIALS[role](kernel, shapes, Inputs(dtype, device, dtype))
    expected = TRIALS[role](plain, shapes, Inputs(dtype, torch.device("cpu"), torch.float32))
    for got, wanted in zip(actual, expected, strict=True):
        require_close(got, wanted, _TOLERANCE[dtype])


def run_tuning_trials(kernels: Kernels, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> None:
    """Run attention and the delta rule on inputs of typical size, to tune them.

    A dummy run won't do, since it has all its keys on one page, and may overwrite the states that it reads. The
    lengths are uneven, so that each candidate's partial tiles are compared with the default's too.
    """
    make = Inputs(dtype, device, dtype, made_on=device)
    attention_trial([1] * 32, [1, *range(700, 3800, 100)])(kernels.decode, shapes, make)
    attention_trial([3500, 555, 5], [3500, 2001, 259])(kernels.prefill, shapes, make)
    for lengths in ([4004, 140, 4], [64] * 60 + [48, 16, 4]):
        images_trial(lengths)(kernels.images, shapes, make)
    if kernels.delta_prefill and shapes.delta and shapes.delta.value_heads:
        delta_trial([(3500, 0, 1), (555, FRESH, 2), (5, CONTINUED, 3)])(kernels.delta_prefill, shapes, make)


def check_quantized_linear(
    linear: Callable[[QuantizedWeight], Callable[[torch.Tensor], torch.Tensor] | None],
    kind: QuantType,
    device: torch.device,
    dtype: torch.dtype,
    rows: tuple[int, ...] = (2, 40),
) -> None:
    matrix, make = random_quantized_weight(kind, 80, torch.arange(608) // 64), Inputs(dtype, device, dtype)
    multiply = linear(matrix)
    assert multiply
    for x in (make.values(count, 608) for count in rows):
        require_close(multiply(x), x.cpu().float() @ matrix.dense().T, _TOLERANCE[dtype])


def check_experts(
    experts: Callable[[Any, Any, int], Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None],
    kind: QuantType | None,
    device: torch.device,
    dtype: torch.dtype,
    count: int = 12,
    chosen: int = 3,
) -> None:
    """Compare with computing every expert for every token. Without a `kind`, the experts are not quantized."""
    width, make = 128, Inputs(dtype, device, dtype)
    if kind:
        given: list[Any] = [
            random_quantized_weight(kind, count * rows, torch.arange(width) // 128) for rows in (2 * width, width)
        ]
        gate_up, down = (codes.dense().view(count, -1, width) for codes in given)
    else:
        given = [make.values(count * rows, width) for rows in (2 * width, width)]
        gate_up, down = (matrix.cpu().float().view(count, -1, width) for matrix in given)
    layer = experts(given[0], given[1], chosen)
    assert layer
    for tokens in (1, 37):
        x = make.values(tokens, width) / 64
        ranks = torch.stack([make.shuffled(count) for _ in range(tokens)])
        logits = (1 - (count - ranks) / 4).to(dtype)  # with no ties among the largest
        top, indices = logits.cpu().float().topk(chosen)
        shares = torch.zeros(tokens, count).scatter_(1, indices, top.softmax(dim=1))
        gate, up = torch.einsum("eoi,ti->teo", gate_up, x.cpu().float()).chunk(2, dim=2)
        expected = torch.einsum("eoi,tei,te->to", down, F.silu(gate) * up, shares)
        require_close(layer(x, logits), expected, _TOLERANCE[dtype])


def random_quantized_weight(kind: QuantType, rows: int, groups: torch.Tensor) -> QuantizedWeight:
    random, most = torch.Generator().manual_seed(0), 16 if kind.endswith("4") else 256
    codes = torch.randint(most, (rows, len(groups)), generator=random, dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    scales = (torch.rand(rows, int(groups.max()) + 1, generator=random) + 0.5) / most
    zeros = torch.randint(most, scales.shape, generator=random).float() if kind.startswith("int") else None
    table = torch.randn(16, generator=random) if kind == "table4" else None
    return QuantizedWeight(kind, codes, groups, scales, zeros, table)


def attempt(action: Callable[[], object]) -> str | None:
    """Run `action`. Returns None, or one line on its failure: an import, a compiler, an assertion or a mismatch."""
    try:
        action()
    except Exception as error:
        message = " ".join(str(error).split())
        return f"{type(error).__name__}: {message if len(message) < 400 else f'{message[:200]} ... {message[-200:]}'}"
    return None


def require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Compare each row's error with that row's own norm, so that one wrong row among many is noticed."""
    if actual.shape != expected.shape:
        raise Mismatch(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.cpu().float(), expected.cpu().float()
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())
    if not error <= tolerance:  # also if it is NaN
        raise Mismatch(f"its relative error is {error:.2g}, and at most {tolerance:g} is rounding")


class Inputs:
    """Makes the same seeded inputs for a kernel and its reference: rounded to `rounding`, then cast to `dtype`."""

    def __init__(
        self, rounding: torch.dtype, device: torch.device, dtype: torch.dtype, made_on: torch.device | None = None
    ) -> None:
        """Values that are `made_on` a GPU are faster to generate, but a CPU cannot reproduce them."""
        self._rounding, self.device, self._dtype, self._made_on = rounding, device, dtype, made_on
        self._random = torch.Generator().manual_seed(0)

    def values(self, *shape: int) -> torch.Tensor:
        if self._made_on:
            return torch.randn(shape, dtype=self._dtype, device=self._made_on)
        return torch.randn(shape, generator=self._random).to(self._rounding).to(self.device, self._dtype)

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self._random).to(self.device)

    def integers(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


Trial = Callable[[Any, Shapes, Inputs], list[torch.Tensor]]


def attention_trial(query_lengths: list[int], kv_lengths: list[int]) -> Trial:
    def trial(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
        width = pages_for(max(kv_lengths), s.page_size)
        table = make.shuffled(len(kv_lengths) * width).int().view(-1, width)
        query_starts, kv_starts = (make.integers([0, *accumulate(n)]) for n in (query_lengths, kv_lengths))
        bounds = (max(query_lengths), max(kv_lengths), s.page_size)
        decodes = query_lengths.count(1)
        layout = PagedLayout(
            query_starts, kv_starts, make.integers(kv_lengths), table, *bounds, decodes, len(kv_lengths) - decodes
        )
        cache = make.values(2, table.numel(), s.page_size, s.kv_heads, s.head_size)
        key_pages, value_pages = cache.to(s.cache_dtype or cache.dtype)
        return [kernel(layout)(make.values(sum(query_lengths), s.heads, s.head_size), key_pages, value_pages)]

    return trial


def images_trial(lengths: list[int]) -> Trial:
    def trial(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
        heads, size = max(1, s.vision_heads), s.vision_head_size
        qk, qkv = make.values(sum(lengths), 2, heads, size), make.values(sum(lengths), 3, heads, size)
        return [kernel(lengths, make.device)(qk[:, 0], qk[:, 1], qkv[:, 2])]  # with the model's strides

    return trial


def delta_trial(chunks: list[tuple[int, int, int]]) -> Trial:
    """Each chunk is a length, a source and a target."""

    def trial(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
        key_heads, heads, key_size, value_size, width = s.delta or DeltaShapes(1, 2, 16, 16)
        lengths, sources, targets = map(list, zip(*chunks, strict=True))
        layout = StateLayout(*map(make.integers, ([0, *accumulate(lengths)], sources, targets)))
        slots, channels = max(*sources, *targets) + 2, 2 * key_heads * key_size + heads * value_size
        conv, rate, dt_bias, norm, conv_states, states = (
            make.values(*shape).float()
            for shape in (
                *((width, channels), (heads,), (heads,), (value_size,)),
                *((slots, width - 1, channels), (slots, heads, key_size, value_size)),
            )
        )
        weights = DeltaWeights(conv / 2, (2 * rate - 3).exp(), dt_bias, norm, 1e-3)  # from long memories to short
        qkvz, ba = make.values(sum(lengths), channels + heads * value_size), make.values(sum(lengths), 2 * heads)
        return [kernel(layout)(qkvz, ba, weights, conv_states, states), conv_states, states.flatten(2)]

    return trial


def _add_layer_norm(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    width = max(1, s.vision_heads) * s.vision_head_size
    residual = make.values(3, width) + 1
    return [kernel(make.values(3, width), residual, make.values(width), make.values(width), 1e-2), residual]


def _add_rms_norm(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    residual = make.values(3, s.hidden_size)
    x, weight = make.values(3, s.hidden_size), make.values(s.hidden_size)
    return [kernel(x, residual, weight.float() if s.delta else weight, 1e-2), residual]


def _rope_and_cache(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    qkv = make.values(5, s.heads + 2 * s.kv_heads, s.head_size)
    cos, sin = make.values(2, 5, 1, s.rotary_size or s.head_size).float()
    cache = make.values(2, 2, s.page_size, s.kv_heads, s.head_size)
    weight, slots = make.values(s.heads + s.kv_heads, s.head_size), make.shuffled(2 * s.page_size)
    norm = HeadNorm(weight.float() if s.delta else weight, 1e-2)
    plain = kernel(qkv.clone(), cos, sin, cache[0], cache[1], slots[:5].clone(), None)
    return [plain, kernel(qkv, cos, sin, cache[0], cache[1], slots[5:10].clone(), norm), cache]


def _silu_mul(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    return [kernel(make.values(3, 2 * (s.mlp_size or 8)))]


def _rotate(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    qkv = make.values(5, 3, max(1, s.vision_heads), s.vision_head_size)
    return [kernel(qkv[:, :2].flatten(1, 2), *make.values(2, 5, 1, s.vision_head_size).float())]


def _quick_gelu(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    return [kernel(make.values(3, s.hidden_size))]


def _sample(kernel: Any, s: Shapes, make: Inputs) -> list[torch.Tensor]:
    params = [(0, 1, 0), (1, 1, 0), (0.7, 0.9, 0), (1.5, 0.8, 20), (2, 1, 5), (3, 0.9, 0), (1, 1, 0)]
    min_p = [0, 0, 0, 0, 0, 0.8, 0]
    logits = make.values(len(params), 1300)
    logits[-1, 7:8] = torch.nan
    tokens = kernel(logits, np.array([(*row, i - 2, 3 * i, min_p[i]) for i, row in enumerate(params)], SAMPLING_ROW))
    return [F.one_hot(tokens.cpu() + 1, 1301)]  # one-hot, or an adjacent token id would pass as rounding


TRIALS: dict[str, Trial] = {
    "decode": attention_trial([1, 1, 1], [1, 256, 700]),
    "prefill": attention_trial([70, 1, 5], [70, 30, 259]),  # a first chunk, a decode, and a chunk across two pages
    "images": images_trial([16, 140, 4]),
    "add_rms_norm": _add_rms_norm,
    "add_layer_norm": _add_layer_norm,
    "rope_and_cache": _rope_and_cache,
    "silu_mul": _silu_mul,
    "rotate": _rotate,
    "quick_gelu": _quick_gelu,
    "sample": _sample,
    # In place, from a shared snapshot, a token with two drafts, and padding.
    "delta_decode": delta_trial(
        [(1, 0, 0), (1, 1, 2), (1, 1, 3), (1, CONTINUED, 4), (1, CONTINUED, 5), (1, FRESH, DISCARDED)]
    ),
    # A decode, a first chunk with a snapshot in it, a chunk shorter than the convolution, one in place, and padding.
    "delta_prefill": delta_trial(
        [(1, 0, 0), (70, FRESH, 1), (2, CONTINUED, 2), (2, 3, 4), (19, 5, 5), (0, FRESH, DISCARDED)]
    ),
}
