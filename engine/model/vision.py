"""Qwen2-VL's vision encoder: a ViT over each image at its own size, then four patches merged to a token."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F

from engine.checkpoint.spec import VisionSpec
from engine.errors import SetupError
from engine.kernels.contract import ImageAttention, Kernels, Rotation
from engine.model.loader import Loader
from engine.model.rope import Rope, frequencies
from engine.parallel.plan import Slice, scaled
from engine.types import Image

_NORM_EPS = 1e-6
_ACTIVATIONS: dict[str, Callable[[torch.Tensor, Kernels], torch.Tensor]] = {
    "quick_gelu": lambda x, kernels: kernels.quick_gelu(x),
    "gelu": lambda x, _: F.gelu(x),
    "silu": lambda x, _: F.silu(x),
}


class VisionBlock:
    def __init__(self, load: Loader, name: str, spec: VisionSpec, mine: Slice) -> None:
        self.heads, self.head_size = len(mine.vision_heads), spec.head_size
        q, k, v = (scaled(mine.vision_heads, spec.head_size, offset=i * spec.hidden_size) for i in range(3))
        self.attention_norm = load.layer_norm(f"{name}.norm1", _NORM_EPS)
        self.qkv = load.column_parallel(*((f"{name}.attn.qkv", channels) for channels in (q, k, v)))
        self.out = load.row_parallel(f"{name}.attn.proj", q)
        self.mlp_norm = load.layer_norm(f"{name}.norm2", _NORM_EPS)
        self.up = load.column_parallel((f"{name}.mlp.fc1", mine.vision_mlp))
        self.down = load.row_parallel(f"{name}.mlp.fc2", mine.vision_mlp)
        self.activation = _ACTIVATIONS[spec.activation]

    def __call__(self, x: torch.Tensor, rotation: Rotation, attend: ImageAttention, kernels: Kernels) -> torch.Tensor:
        x += self.out(self._attention(self.attention_norm(x), rotation, attend, kernels))
        x += self.down(self.activation(self.up(self.mlp_norm(x)), kernels))
        return x

    def _attention(self, x: torch.Tensor, rotation: Rotation, attend: ImageAttention, kernels: Kernels) -> torch.Tensor:
        if not self.heads:
            return x[:, :0]
        q, k, v = self.qkv(x).view(len(x), 3, self.heads, self.head_size).unbind(1)
        return attend(kernels.rotate(q, *rotation), kernels.rotate(k, *rotation), v).flatten(1)


class VisionEncoder:
    def __init__(self, load: Loader, spec: VisionSpec, mine: Slice) -> None:
        if spec.activation not in _ACTIVATIONS:
            raise SetupError(f"The vision encoder's activation {spec.activation!r} is not supported.")
        load = replace(load, decode=False)
        self.spec, self.device, self.dtype = spec, load.precision.device, load.precision.dtype
        self.mean = torch.tensor(spec.pixel_mean).to(self.device)
        self.std = torch.tensor(spec.pixel_std).to(self.device)
        pairs = spec.head_size // 4  # for each of row and column
        self.rope = Rope(frequencies(pairs, spec.rope_theta).repeat(2), (pairs, pairs), self.device)
        # A convolution whose stride is its kernel is a matrix product.
        kernel = load.weights.read("visual.patch_embed.proj.weight").flatten(1)
        self.embed = load.precision.linear(kernel, decode=False, exact=True)
        self.blocks = [VisionBlock(load, f"visual.blocks.{i}", spec, mine) for i in range(spec.num_layers)]
        self.merge_norm = load.layer_norm("visual.merger.ln_q", _NORM_EPS)
        self.merge_up = load.column_parallel(("visual.merger.mlp.0", mine.merger))
        self.merge_down = load.row_parallel("visual.merger.mlp.2", mine.merger)

    def __call__(self, images: list[Image], kernels: Kernels) -> list[torch.Tensor]:
        """Each image's features, [tokens, text hidden size], from one pass over all of them."""
        x = self.embed(torch.cat([self._patches(image) for image in images]))  # [P, hidden]
        rotation = self.rope(torch.cat([self._positions(image) for image in images]))
        lengths = [image.num_tokens * self.spec.patches_per_token for image in images]
        attend = kernels.images(lengths, self.device)
        for block in self.blocks:
            x = block(x, rotation, attend, kernels)
        merged = self.merge_norm(x).view(-1, self.spec.merged_size)
        features = self.merge_down(F.gelu(self.merge_up(merged)))
        return list(features.split([image.num_tokens for image in images]))

    def _patches(self, image: Image) -> torch.Tensor:
        """[P, 3 * frames * patch * patch]. A token's patches are adjacent, and a picture is a still clip."""
        (rows, columns), merge, patch = image.grid, self.spec.merge_size, self.spec.patch_size
        shape = (rows, columns, merge, merge, 3, self.spec.temporal_patch_size, patch, patch)
        patches = torch.empty(shape, dtype=self.dtype, device=self.device)
        frames = image.pixels.reshape(-1, rows, merge, patch, columns, merge, patch, 3)
        for frame, times in zip(frames, patches.chunk(len(frames), dim=5), strict=True):
            pixels = torch.tensor(frame).to(self.device).float().div_(255).sub_(self.mean).div_(self.std)
            times.copy_(pixels.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5))
            del pixels  # before the next frame's, so that a video needs no more memory than a picture
        return patches.flatten(4).flatten(0, 3)

    def _positions(self, image: Image) -> torch.Tensor:
        """[P, 2]: each patch's row and column, in the order of `_patches`."""
        (rows, columns), merge = image.grid, self.spec.merge_size
        row = torch.arange(rows * merge, device=self.device).view(rows, 1, merge, 1)
        column = torch.arange(columns * merge, device=self.device).view(1, columns, 1, merge)
        return torch.stack(torch.broadcast_tensors(row, column), dim=-1).view(-1, 2)
