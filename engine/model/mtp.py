"""The multi-token prediction (MTP) head: one more decoder layer, which guesses the token after the next."""

import torch

from engine.checkpoint.layout import MTP
from engine.checkpoint.spec import TextSpec
from engine.kernels.contract import Kernels
from engine.layers.loader import Loader
from engine.layers.step import LayerCache
from engine.model.text import Batch, DecoderLayer, TextDecoder
from engine.parallel.plan import Slice


class MtpHead:
    """It shares the decoder's embedding, rotation and output head, and has a KV cache of its own."""

    def __init__(self, load: Loader, spec: TextSpec, shard: Slice, decoder: TextDecoder) -> None:
        self.decoder = decoder
        self.embedding_norm, self.hidden_norm, self.norm = (
            load.norm(f"{MTP}.{name}", spec.norm_eps, spec.zero_centered_norms)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.fc = load.column_parallel((f"{MTP}.fc", None))
        self.layer = DecoderLayer(load, f"{MTP}.layers.0", spec, shard, None, spec.experts)

    def __call__(self, batch: Batch, hidden: torch.Tensor, cache: LayerCache, kernels: Kernels) -> torch.Tensor:
        """Row t has the position and the `hidden` state of token t, and the id of token t + 1.

        Returns hidden states for the sampled rows, whose logits are for token t + 2.
        """
        embedded, step = self.decoder.embed(batch), self.decoder.step(batch, kernels)
        x = self.fc(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=1))
        x, residual = self.layer(x, torch.zeros_like(x), cache, step, batch.sampled_rows)
        return self.norm.add(x, residual, kernels)
