"""The work that a model without experts needs, calculated from its shape."""

import math

from engine.checkpoint.layout import layers
from engine.checkpoint.spec import ModelSpec


def decoder_parameters(spec: ModelSpec) -> int:
    """The parameters of the decoder's matrices, without the embedding and the output head."""
    matrices = (each for each in layers(spec) if each.name.startswith("model.layers.") and each.kind != "table")
    return sum(math.prod(each.shape) for each in matrices)


def prefill_flops(spec: ModelSpec, tokens: int) -> int:
    """The decoder's matmuls, and causal attention in the layers that have it."""
    text = spec.text
    attending = sum(not text.linear_attention_in(layer) for layer in range(text.num_layers))
    return 2 * tokens * (decoder_parameters(spec) + attending * text.num_heads * text.head_size * tokens)
