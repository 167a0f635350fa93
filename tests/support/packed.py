"""Quantized matrices with every arrangement of groups."""

import torch

from engine.kernels.self_check import Inputs, random_quantized_weight, require_close
from engine.kernels.torch.packed import PackedLinear, pack

GROUPS = {
    "of 32, the last one short": torch.arange(172) // 32,
    "of 128": torch.arange(640) // 128,
    "a whole row": torch.zeros(200, dtype=torch.int64),
    "cut inside a group": torch.arange(80, 480) // 64,
    "scattered": torch.randperm(512, generator=torch.Generator().manual_seed(0))[:400] // 128,
}


def assert_packed_matmul_is_right(matmul, kind, groups, rows, dtype=torch.float32, tolerance=1e-4):
    matrix, make = random_quantized_weight(kind, 37, GROUPS[groups]), Inputs(dtype, torch.device("cpu"), dtype)
    packed = pack(matrix)
    layer = PackedLinear(matmul(packed), packed.order, None)
    for x in (make.values(count, matrix.shape[1]) for count in rows):
        require_close(layer(x), x.float() @ matrix.dense().T, tolerance)
