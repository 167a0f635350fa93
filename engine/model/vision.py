"""The vision encoder: a ViT over each image at its own size, then four patches merged to a token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.checkpoint.layout import PATCHES
from engine.checkpoint.spec import VisionSpec
from engine.errors import SetupError
from engine.kernels.contract import ImageAttention, Kernels, Rotation
from engine.model import patches
from engine.model.loader import Loader
from engine.model.projection import RowAdapters
from engine.model.rope import Rope, frequencies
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


class _Pass(NamedTuple):
    """What all blocks share in one pass."""

    kernels: Kernels
    rotation: Rotation
    adapters: RowAdapters


class VisionBlock:
    def __init__(self, load: Loader, name: str, spec: VisionSpec, mine: Slice) -> None:
        if not (activation := _ACTIVATIONS.get((spec.activation, len(spec.names.up) > 1))):
            raise SetupError(f"The vision encoder's activation {spec.activation!r} is not supported.")
        self.heads, self.head_size, self.activation = len(mine.vision_heads), spec.head_size, activation
        q, k, v = (scaled(mine.vision_heads, spec.head_size, offset=i * spec.hidden_size) for i in range(3))
        self.attention_norm = load.norm(f"{name}.norm1", _NORM_EPS, spec.rms_norm)
        self.qkv = load.column_parallel(*((f"{name}.attn.qkv", channels) for channels in (q, k, v)))
        self.out = load.row_parallel(f"{name}.attn.proj", q)
        self.mlp_norm = load.norm(f"{name}.norm2", _NORM_EPS, spec.rms_norm)
        self.up = load.column_parallel(*((f"{name}.mlp.{up}", mine.vision_mlp) for up in spec.names.up))
        self.down = load.row_parallel(f"{name}.mlp.{spec.names.down}", mine.vision_mlp)

    def __call__(self, x: torch.Tensor, attend: ImageAttention, shared: _Pass) -> torch.Tensor:
        x += self.out(self._attention(self.attention_norm(x), attend, shared), shared.adapters)
        x += self.down(self.activation(self.up(self.mlp_norm(x), shared.adapters), shared.kernels), shared.adapters)
        return x

    def _attention(self, x: torch.Tensor, attend: ImageAttention, shared: _Pass) -> torch.Tensor:
        if not self.heads:
            return x[:, :0]
        rotate, rotation = shared.kernels.rotate, shared.rotation
        q, k, v = self.qkv(x, shared.adapters).view(len(x), 3, self.heads, self.head_size).unbind(1)
        return attend(rotate(q, *rotation), rotate(k, *rotation), v).flatten(1)


class Merger:
    def __init__(self, load: Loader, name: str, spec: VisionSpec, mine: Slice, normed_size: int) -> None:
        self.normed_size, self.merged_size = normed_size, spec.merged_size
        self.norm = load.norm(f"{name}.{spec.names.merger_norm}", _NORM_EPS, spec.rms_norm)
        self.up = load.column_parallel((f"{name}.{spec.names.merger_up}", mine.merger))
        self.down = load.row_parallel(f"{name}.{spec.names.merger_down}", mine.merger)

    def __call__(self, x: torch.Tensor, adapters: RowAdapters) -> torch.Tensor:
        """From a row for each patch to one for each token."""
        merged = self.norm(x.view(-1, self.normed_size)).view(-1, self.merged_size)
        return self.down(F.gelu(self.up(merged, adapters)), adapters)


class VisionEncoder:
    def __init__(self, load: Loader, spec: VisionSpec, mine: Slice) -> None:
        load = replace(load, decode=False)
        self.spec, self.device, self.dtype = spec, load.precision.device, load.precision.dtype
        self.mean, self.std = (torch.tensor(values).to(self.device) for values in (spec.pixel_mean, spec.pixel_std))
        pairs = spec.head_size // 4  # for each of row and column
        self.rope = Rope(frequencies(pairs, spec.rope_theta).repeat(2), [0] * pairs + [1] * pairs, self.device)
        self.embed = load.column_parallel((PATCHES, None), exact=True)  # a convolution whose stride is its kernel
        self.position_table = load.tensor("visual.pos_embed.weight") if spec.position_table_side else None
        self.blocks = [VisionBlock(load, f"visual.blocks.{i}", spec, mine) for i in range(spec.num_layers)]
        self.merger = Merger(load, "visual.merger", spec, mine, spec.hidden_size)
        self.deepstack = {
            layer: Merger(load, f"visual.deepstack_merger_list.{i}", spec, mine, spec.merged_size)
            for i, layer in enumerate(spec.deepstack_layers)
        }

    def __call__(self, images: list[Image], kernels: Kernels, adapters: Sequence[int] = ()) -> list[torch.Tensor]:
        """Each image's features, [tokens, feature size], from one pass over all of them. `adapters` has each one's."""
        spec, device, tokens = self.spec, self.device, [image.num_tokens for image in images]
        by_token = by_patch = None
        if any(adapters):
            by_token = (
                torch.tensor(adapters, dtype=torch.int32).repeat_interleave(torch.tensor(tokens)).to(device)[:, None]
            )
            by_patch = by_token.repeat_interleave(spec.patches_per_token, dim=0)

        x = self.embed(torch.cat([patches.cut(i, spec, self.mean, self.std, self.dtype) for i in images]), by_patch)
        if self.position_table is not None:
            x += torch.cat([patches.learned_positions(self.position_table, image, spec) for image in images])
        positions = torch.cat([patches.positions(image, spec.merge_size, device) for image in images])
        whole = in_windows = kernels.images([count * spec.patches_per_token for count in tokens], device)
        if spec.window_layers:  # each image keeps its own run of rows, in which attention does not mind the order
            windows = patches.windows(images, spec)
            order, in_windows = torch.from_numpy(windows.order).to(device), kernels.images(windows.lengths, device)
            x, positions = (rows.unflatten(0, (len(order), -1))[order].flatten(0, 1) for rows in (x, positions))

        shared, levels = _Pass(kernels, self.rope(positions), by_patch), []
        for index, block in enumerate(self.blocks):
            x = block(x, in_windows if index in spec.window_layers else whole, shared)
            if index in self.deepstack:
                levels.append(self.deepstack[index](x, by_token))
        features = self.merger(x, by_token)
        features = torch.cat([features, *levels], dim=1) if levels else features
        return list((features[order.argsort()] if spec.window_layers else features).split(tokens))
