"""The CPU's counterpart of a CUDA graph: records the kernels that a step launches, to replay on the same memory.

Streaming the weights flushes the CPU's caches between any two kernels, so the Python around them runs several times
slower than it would alone. A replay skips that Python.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATIONS = (torch.ops.aten.new_empty, torch.ops.aten.empty_like, torch.ops.aten.empty)


class _Current(threading.local):
    calls: list[Callable[[], object]] | None = None


_current = _Current()


def launch(kernel: Any, *args: Any) -> None:
    kernel(*args)
    if _current.calls is not None:
        _current.calls.append(partial(kernel, *(kind(arg) for kind, arg in zip(kernel.argtypes, args, strict=True))))


def record(run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`run` must not read a tensor's values on the host, nor call another process."""
    with _Recording() as recording:
        _current.calls = recording.calls
        try:
            output = run()
        finally:
            _current.calls = None

    def replay() -> torch.Tensor:
        for call in recording.calls:
            call()
        return output

    return replay


class _Recording(TorchDispatchMode):
    """Records the few torch operators that run between the native kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._kept: list[object] = []  # keeps tensors alive, since the recorded kernels hold only their addresses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # only decomposing `to` or `flatten` shows whether it makes a view or a copy
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = op(*args, **kwargs)
        self._kept.append(result)
        if op._schema.is_mutable:
            self.calls.append(partial(op, *args, **kwargs))
        elif not (op.is_view or op.overloadpacket in _ALLOCATIONS):
            self.calls.append(partial(_again, partial(op, *args, **kwargs), result))
        return result


def _again(compute: Callable[[], Any], into: Any) -> None:
    if isinstance(into, torch.Tensor):
        into.copy_(compute())
    else:
        for old, new in zip(into, compute(), strict=True):
            old.copy_(new)
