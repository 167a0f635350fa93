"""A layer norm or an RMS norm."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.kernels.contract import Kernels


class Norm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None  # None for an RMS norm
    eps: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is None:
            return F.rms_norm(x.to(self.weight.dtype), list(self.weight.shape), self.weight, self.eps).to(x.dtype)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def add(self, x: torch.Tensor, residual: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """Adds a branch's output to the residual in place, and returns the norm of the sum."""
        if self.bias is None:
            return kernels.add_rms_norm(x, residual, self.weight, self.eps)
        return kernels.add_layer_norm(x, residual, self.weight, self.bias, self.eps)
