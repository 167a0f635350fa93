"""The plain gated delta rule against transformers' layer. The other back ends are checked against the plain one."""

from itertools import accumulate

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from engine.kernels.contract import DeltaWeights, StateLayout
from engine.kernels.torch.gated_delta import gated_delta
from engine.types import CONTINUED, DISCARDED, FRESH


@pytest.mark.parametrize(
    "steps",
    [
        [[(150, FRESH, DISCARDED)]],
        [[(1, FRESH, 0)], [(2, 0, 1), (65, CONTINUED, 0)], [(1, 0, 0)], [(1, 0, 1), (80, CONTINUED, DISCARDED)]],
    ],
)
@torch.inference_mode()
def test_any_cut_into_chunks_and_steps_gives_the_output_of_transformers(steps):
    torch.manual_seed(0)
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
    config = Qwen3_5TextConfig(hidden_size=32, linear_num_key_heads=2, linear_num_value_heads=6, **sizes)
    layer, x = Qwen3_5GatedDeltaNet(config, 0), torch.randn(150, 32)
    layer.A_log.copy_(torch.linspace(-6, 4, 6))  # the last head's decay would overflow if it were not masked
    for small in (layer.dt_bias, layer.norm.weight):
        small.normal_()
    weights = DeltaWeights(layer.conv1d.weight[:, 0].T, layer.A_log.exp(), layer.dt_bias, layer.norm.weight, 1e-6)
    qkvz = torch.cat([layer.in_proj_qkv(x), layer.in_proj_z(x)], dim=1)
    ba = torch.cat([layer.in_proj_b(x), layer.in_proj_a(x)], dim=1)
    pools, outs = (torch.full((2, 3, 104), torch.nan), torch.full((2, 6, 8, 12), torch.nan)), []
    for chunks in steps:
        lengths, sources, targets = zip(*chunks, strict=True)
        layout = StateLayout(*map(torch.tensor, ([0, *accumulate(lengths)], sources, targets)))
        rows = slice(done := sum(map(len, outs)), done + sum(lengths))
        outs.append(gated_delta(layout)(qkvz[rows], ba[rows], weights, *pools))
    torch.testing.assert_close(layer.out_proj(torch.cat(outs)), layer(x[None])[0], atol=1e-5, rtol=1e-4)
