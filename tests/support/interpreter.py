"""An engine on a CPU that takes a GPU's path, with Triton's interpreter for its kernels."""

from dataclasses import replace

from engine.kernels import select
from engine.kernels.triton import layers, matmul
from engine.runtime import runner


def use_triton(monkeypatch, roles=True):
    """Without `roles`, it is used only for quantized weights and experts."""
    precision = runner.select_precision
    monkeypatch.setattr(runner, "select_precision", lambda *args: replace(precision(*args), native=False, triton=True))
    for check in ("linear_problem", "experts_problem"):  # other tests run the checks, which are slow
        monkeypatch.setattr(layers, check, lambda *args: None)
    monkeypatch.setattr(matmul, "_FOR_FLOAT32", [matmul.Blocks(512, 256, 4, 1, 1)])  # few programs are faster here
    if roles:
        monkeypatch.setattr(select, "usable_back_ends", lambda *args: {"triton", "torch"})
        monkeypatch.setattr(select, "find_problem", lambda *args: None)
