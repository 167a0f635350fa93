"""The vision encoder: a ViT over each image at its own size, then four patches merged to a token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from engine.checkpoint.layout import PATCHES
from engine.checkpoint.spec import VisionSpec
from engine.errors import SetupError
from engine.kernels.contract import ImageAttention, Kernels, Rotation
from engine.kernels.native.ops import tanh_gelu
from engine.kernels.transfer import upload
from engine.layers.linear import RowAdapters
from engine.layers.loader import Loader
from engine.layers.rope import Rope, frequencies
from engine.model import patches
from engine.parallel.plan import Slice, scaled
from engine.types import Image

_NORM_EPS = 1e-6
# By the config's name, and whether the MLP has a gate.
_ACTIVATIONS: dict[tuple[str, bool], Callable[[torch.Tensor, Kernels], torch.Tensor]] = {
    ("quick_gelu", False): lambda x, kernels: kernels.quick_gelu(x),
    ("gelu", False): lambda x, _: F.gelu(x),
    ("gelu_pytorch_tanh", False): lambda x, _: F.gelu(x, approximate="tanh"),
    ("silu", False): lambda x, _: F.silu(x),
    ("silu", True): lambda x, kernels: kernels.silu_mul(x),
}


def _native_tanh_gelu(x: torch.Tensor, _: Kernels) -> torch.Tensor:
    return tanh_gelu(x)


class _Pass(NamedTuple):
    """What all blocks share in one pass."""

    kernels: Kernels
    rotation: Rotation
    adapters: RowAdapters


class VisionBlock:
    def __init__(self, load: Loader, name: str, spec: VisionSpec, shard: Slice) -> None:
        if not (activation := _ACTIVATIONS.get((spec.activation, len(spec.names.up) > 1))):
            raise SetupError(f"The vision encoder's activation {spec.activation!r} is not supported.")
        if load.precision.native and spec.activation == "gelu_pytorch_tanh":
            activation = _native_tanh_gelu
        self.heads, self.head_size, self.activation = len(shard.vision_heads), spec.head_size, activation
        q, k, v = (scaled(shard.vision_heads, spec.head_size, offset=i * spec.hidden_size) for i in range(3))
        self.attention_norm = load.norm(f"{name}.norm1", _NORM_EPS)
        self.qkv = load.column_parallel(*((f"{name}.attn.qkv", channels) for channels in (q, k, v)))
        self.out = load.row_parallel(f"{name}.attn.proj", q)
        self.mlp_norm = load.norm(f"{name}.norm2", _NORM_EPS)
        self.up = load.column_parallel(*((f"{name}.mlp.{up}", shard.vision_mlp) for up in spec.names.up), align=True)
        self.down = load.row_parallel(f"{name}.mlp.{spec.names.down}", shard.vision_mlp, align=True)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor, attend: ImageAttention, shared: _Pass) -> torch.Tensor:
        """The first norm adds `x`, the previous branch's output, to `residual`. Returns this block's MLP output."""
        kernels, adapters = shared.kernels, shared.adapters
        x = self.out(self._attention(self.attention_norm.add(x, residual, kernels), attend, shared), adapters)
        x = self.up(self.mlp_norm.add(x, residual, kernels), adapters)
        x = self.activation(x, kernels)
        return self.down(x, adapters)

    def _attention(self, x: torch.Tensor, attend: ImageAttention, shared: _Pass) -> torch.Tensor:
        if not self.heads:
            return x[:, :0]
        qkv = self.qkv(x, shared.adapters).view(len(x), -1, self.head_size)
        qk, v = qkv.split_with_sizes([2 * self.heads, self.heads], 1)
        q, k = shared.kernels.rotate(qk, *shared.rotation).chunk(2, dim=1)
        return attend(q, k, v).flatten(1)


class Merger:
    def __init__(self, load: Loader, name: str, spec: VisionSpec, shard: Slice, normed_size: int) -> None:
        self.normed_size, self.merged_size = normed_size, spec.merged_size
        self.norm = load.norm(f"{name}.{spec.names.merger_norm}", _NORM_EPS)
        self.up = load.column_parallel((f"{name}.{spec.names.merger_up}", shard.merger))
        self.down = load.row_parallel(f"{name}.{spec.names.merger_down}", shard.merger)

    def __call__(self, x: torch.Tensor, adapters: RowAdapters) -> torch.Tensor:
        """Merge the rows of each token's patches into one row."""
        merged = self.norm(x.view(-1, self.normed_size)).view(-1, self.merged_size)
        return self.down(F.gelu(self.up(merged, adapters)), adapters)


class PatchEmbedding:
    """A convolution whose stride equals its kernel size, computed as a matmul."""

    def __init__(self, load: Loader, spec: VisionSpec) -> None:
        self.spec, self.device, self.dtype = spec, load.precision.device, load.precision.dtype
        self.picture_colours = self._placed((spec.pixel_mean, spec.pixel_std))
        self.clip_colours = self._placed(spec.video.colours) if spec.video else self.picture_colours
        self.of_clips = load.column_parallel((PATCHES, None), exact=True)
        # A still image is a clip of identical frames, so one frame times the sum of the frames' weights is enough.
        summed = load.weights.read(f"{PATCHES}.weight").float().sum(dim=2).flatten(1)
        bias = load.tensor(f"{PATCHES}.bias") if spec.patch_bias else None
        self.of_pictures = load.precision.linear(summed, bias, decode=False, exact=True)

    def __call__(self, images: list[Image], adapters: RowAdapters) -> torch.Tensor:
        depth = self.spec.temporal_patch_size
        runs = [(still, list(run)) for still, run in groupby(images, lambda image: image.pixels.ndim == 3)]
        if adapters is not None:
            return self.of_clips(_joined([self._pixels(run, still, depth) for still, run in runs]), adapters)
        rows = [
            self.of_pictures(self._pixels(run, still, 1)) if still else self.of_clips(self._pixels(run, still, depth))
            for still, run in runs
        ]
        return _joined(rows)

    def _placed(self, mean_and_std: tuple[tuple[float, ...], ...]) -> torch.Tensor:
        return torch.tensor(mean_and_std, dtype=torch.float32).to(self.device)[..., None]

    def _pixels(self, images: list[Image], still: bool, frames: int) -> torch.Tensor:
        mean, std = self.picture_colours if still else self.clip_colours
        values = patches.cut(images, self.spec, frames, self.device).float().div_(255).sub_(mean).div_(std)
        return values.to(self.dtype).flatten(1)


def _joined(rows: list[torch.Tensor]) -> torch.Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)


class VisionEncoder:
    def __init__(self, load: Loader, spec: VisionSpec, shard: Slice) -> None:
        load = replace(load, decode=False)
        self.spec, self.device, self.dtype = spec, load.precision.device, load.precision.dtype
        pairs = spec.head_size // 4  # for each of row and column
        self.rope = Rope(frequencies(pairs, spec.rope_theta).repeat(2), [0] * pairs + [1] * pairs, self.device)
        self.embed = PatchEmbedding(load, spec)
        self.position_table = load.tensor("visual.pos_embed.weight") if spec.position_table_side else None
        self.blocks = [VisionBlock(load, f"visual.blocks.{i}", spec, shard) for i in range(spec.num_layers)]
        self.merger = Merger(load, "visual.merger", spec, shard, spec.hidden_size)
        self.deepstack = {
            layer: Merger(load, f"visual.deepstack_merger_list.{i}", spec, shard, spec.merged_size)
            for i, layer in enumerate(spec.deepstack_layers)
        }

    def __call__(self, images: list[Image], kernels: Kernels, adapters: Sequence[int] = ()) -> list[torch.Tensor]:
        """Encode all images in one pass, each with its entry of `adapters`. Returns [tokens, feature size] for each."""
        spec, device, tokens = self.spec, self.device, [image.num_tokens for image in images]
        by_token = by_patch = None
        if any(adapters):
            numbers = np.array(adapters, np.int32).repeat(tokens)[:, None]
            by_token, by_patch = upload(numbers, device), upload(numbers.repeat(spec.patches_per_token, 0), device)

        x = self.embed(images, by_patch)
        if self.position_table is not None:
            x += torch.cat([patches.learned_positions(self.position_table, image, spec) for image in images])
        positions = upload(np.concatenate([patches.positions(image, spec.merge_size) for image in images]), device)
        whole = in_windows = kernels.images([count * spec.patches_per_token for count in tokens], device)
        if spec.window_layers:  # reordering stays within each image, so full attention is unaffected
            windows = patches.windows(images, spec)
            order, in_windows = upload(windows.order, device), kernels.images(windows.lengths, device)
            x, positions = (rows.unflatten(0, (len(order), -1))[order].flatten(0, 1) for rows in (x, positions))

        shared, residual, levels = _Pass(kernels, self.rope(positions), by_patch), torch.zeros_like(x), []
        for index, block in enumerate(self.blocks):
            x = block(x, residual, in_windows if index in spec.window_layers else whole, shared)
            if index in self.deepstack:
                levels.append(self.deepstack[index](x + residual, by_token))
        x = residual.add_(x)
        if x.dtype == torch.float16:  # Qwen2.5-VL's last block can overflow, and infinity would make the norm NaN
            x.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        features = self.merger(x, by_token)
        features = torch.cat([features, *levels], dim=1) if levels else features
        if spec.window_layers:
            features = features[upload(windows.order.argsort(), device)]
        return list(features.split(tokens))
