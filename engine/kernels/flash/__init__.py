"""FlashAttention, from the flash-attn package or from the copy inside torch."""
