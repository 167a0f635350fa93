"""Finding, on tensors without memory, the operators that would make the host wait for a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.published import META
from tests.support.tape import WAITS


class Operators(TorchDispatchMode):
    """Passes each operator to `note`. Composite ones arrive whole in inference mode, so it decomposes them."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket is not torch.ops.aten.native_layer_norm:  # one kernel on a GPU
            with self:
                if (out := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        out = op(*args, **kwargs)
        self.note(op, args, kwargs, [t for t in tree_leaves((args, kwargs, out)) if isinstance(t, torch.Tensor)])
        return out


def noting_waits(found):
    """Lists the operators that would make the host wait for a GPU."""

    def note(op, args, kwargs, tensors):
        queued = kwargs.get("non_blocking") or (op == torch.ops.aten.copy_.default and args[2:] == (True,))
        if op.overloadpacket in WAITS or (len({t.device for t in tensors if t.dim()}) > 1 and not queued):
            found.append(op)

    return Operators(note)


class MadeOnTheDevice(torch.overrides.TorchFunctionMode):
    """A tensor made from a Python list is copied with a wait, and the dispatcher does not see it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        from_list = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        by_list = function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[1], list)
        assert not by_list
        assert not (from_list and out.device == META)
        return out
