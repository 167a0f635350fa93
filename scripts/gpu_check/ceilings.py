"""What the device can do at best, and the least work that a model asks of it."""

import time
from collections.abc import Callable
from statistics import median

import torch

from engine.checkpoint.layout import EMBEDDING
from engine.checkpoint.spec import LinearAttention, ModelSpec, TextSpec
from engine.parallel.plan import plan_shards
from engine.planning.sizes import bytes_per_state
from engine.planning.weights import Storage, rank_bytes


def memory_bandwidth(device: str) -> float:
    """Bytes read and written each second by a large copy."""
    source = torch.ones(2**30 if device == "cuda" else 2**26, dtype=torch.uint8, device=device)
    target = source.clone()
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def matmul_peak(device: str, dtype: torch.dtype) -> float:
    """Floating-point operations each second in a large matmul of random numbers."""
    side = 8192 if device == "cuda" else 256
    a, b = torch.randn(2, side, side, device=device).to(dtype)
    return 2 * side**3 / seconds(lambda: a @ b.T)


def seconds(run: Callable[[], torch.Tensor]) -> float:
    """Time short bursts with pauses, so the power limit does not lower the clock. That gives the true ceiling."""
    times = []
    for _ in range(5):
        time.sleep(0.05)
        run().flatten()[0].item()  # waits for the device
        started = time.perf_counter()
        for _ in range(10):
            last = run()
        last.flatten()[0].item()
        times.append((time.perf_counter() - started) / 10)
    return median(times)


def decode_bytes(spec: ModelSpec, itemsize: int) -> float:
    """What one token moves: the layers' weights with only its own experts, the output head, and its state twice."""
    [shard], storage, text = plan_shards(spec, 1), Storage(itemsize, itemsize, gpu=True), spec.text
    total = float(rank_bytes(spec, shard, 0, storage, "model.layers.") + rank_bytes(spec, shard, 0, storage, EMBEDDING))
    if experts := text.experts:
        for layer in experts.layers:
            stored = rank_bytes(spec, shard, 0, storage, f"model.layers.{layer}.mlp.experts.")
            total -= stored * (1 - experts.per_token / experts.count)
    return total + 2 * bytes_per_state(spec, shard)


def prefill_operations(text: TextSpec, tokens: int) -> float:
    """Causal attention counts as half of full attention. The last layer's MLP runs on one row, and is left out."""
    queries, rows, mixing = text.num_heads * text.head_size, 0, 0.0
    for layer in range(text.num_layers):
        if linear := text.linear_attention_in(layer):
            outputs = linear.value_heads * linear.value_size
            rows += linear.conv_channels(linear.key_heads) + outputs + 2 * linear.value_heads
            mixing += delta_operations(linear, tokens)
        else:
            outputs = queries
            rows += queries * (1 + text.attention_gate) + 2 * text.num_kv_heads * text.head_size
            mixing += 2 * tokens**2 * queries
        if layer < text.num_layers - 1:
            experts = text.experts_in(layer)
            width = experts.per_token * experts.mlp_size + experts.shared_mlp_size if experts else text.mlp_size
            rows += outputs + 3 * width
    return 2 * tokens * text.hidden_size * rows + mixing


def delta_operations(linear: LinearAttention, tokens: int) -> float:
    """For each token of one layer, the key reads the state, the write is added to it, and the query reads it."""
    return 6 * tokens * linear.value_heads * linear.key_size * linear.value_size


def delta_bytes(linear: LinearAttention, tokens: int, sequences: int, itemsize: int) -> float:
    """One layer reads its inputs and writes its outputs once, and reads and writes each sequence's state."""
    channels, values = linear.conv_channels(linear.key_heads), linear.value_heads * linear.value_size
    state = 4 * (linear.key_size * values + (linear.conv_width - 1) * channels)
    return tokens * (channels + 2 * values + 2 * linear.value_heads) * itemsize + 2 * sequences * state


def vision_operations(spec: ModelSpec, tokens: int) -> float:
    vision, patches = spec.vision, tokens * spec.vision.patches_per_token
    width, window = vision.hidden_size, vision.window_side**2 * vision.patches_per_token
    block = width * (4 * width + (len(vision.names.up) + 1) * vision.mlp_size)
    keys = sum(window if layer in vision.window_layers else patches for layer in range(vision.num_layers))
    mergers = (1 + len(vision.deepstack_layers)) * vision.merged_size * (vision.merged_size + spec.text.hidden_size)
    return 2 * patches * (vision.num_layers * block + 2 * keys * width) + 2 * tokens * mergers
