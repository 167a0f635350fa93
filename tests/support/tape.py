"""An imitation of CUDA graph capture on a CPU.

Like the real thing, it records operators with the very tensors that they touched, and a replay runs them again into
the same outputs. No Python runs in a replay, and a capture may not read a value back.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from engine.runtime import graphs, start

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.equal}


class NoReadingBack(torch.overrides.TorchFunctionMode):
    """These never reach the dispatcher on a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise RuntimeError(f"operation not permitted when stream is capturing: {function.__name__}")
        with torch._C.DisableTorchFunction():
            return function(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in WAITS:
            raise RuntimeError(f"operation not permitted when stream is capturing: {op}")
        with self:  # under inference mode, composite operators arrive whole
            if (out := op.decompose(*args, **kwargs)) is not NotImplemented:
                return out
        out = op(*args, **kwargs)
        if not op.is_view:  # which launches nothing
            self.entries.append((op, args, kwargs, out))
        return out

    def replay(self):
        Tape.replays, Tape.last_replayed = Tape.replays + 1, self
        for op, args, kwargs, out in self.entries:
            for recorded, fresh in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)


def imitate_capture(monkeypatch):
    for module in ("precision", "select"):
        monkeypatch.setattr(f"engine.kernels.{module}.native_problem", lambda: "a tape sees only torch's operators")

    @contextmanager
    def capture(tape, pool, stream, capture_error_mode):
        with NoReadingBack(), tape:
            yield

    def launch(kernel, *args, run=InterpretedFunction.run, **settings):
        """A Triton kernel is one entry of the tape."""
        if isinstance(tape := _get_current_dispatch_mode(), Tape):
            tape.entries.append((partial(run, kernel), args, settings, None))
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            run(kernel, *args, **settings)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {
        "CUDAGraph": Tape,
        "graph": capture,
        "graph_pool_handle": lambda: (0, 1),
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    for module in (graphs, start):
        monkeypatch.setattr(module, "captures", lambda device: True)
