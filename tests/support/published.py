"""The published models' configs, and ranks of them whose tensors have shapes but no memory."""

import json
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.checkpoint.files import Checkpoint
from engine.checkpoint.layout import OUTPUT_HEAD, expected_shapes
from engine.kernels.select import load_kernels
from engine.parallel.group import Distributed, Group
from engine.planning.fit import Hardware
from engine.runtime import memory, runner, sampler

META = torch.device("meta")
FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
SIZES = {
    "2B": (1536, 8960, 28, 12, 2, 151936),
    "7B": (3584, 18944, 28, 28, 4, 152064),
    "72B": (8192, 29568, 80, 64, 8, 152064),
}
DEFAULT_KERNELS = {"decode": "triton", "prefill": "torch-flash", "images": "torch-flash"} | dict.fromkeys(
    ["add_rms_norm", "rope_and_cache", "silu_mul"], "triton"
)
DEFAULT_KERNELS |= dict.fromkeys(["rotate", "quick_gelu"], "torch")


def write_config(name, folder, depth=None):
    """Only the two files that `plan` may read. `depth` cuts both towers short."""
    sizes = dict(zip(FIELDS, SIZES[name], strict=True))
    config = sizes | {
        "num_hidden_layers": depth or sizes["num_hidden_layers"],
        "model_type": "qwen2_vl",
        "tie_word_embeddings": name == "2B",
        "max_position_embeddings": 32768,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {
            "depth": depth or 32,
            "embed_dim": 1280,
            "num_heads": 16,
            "hidden_size": sizes["hidden_size"],
        },
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 3136, "max_pixels": 12845056}))
    return str(folder)


class EmptyWeights:
    def __init__(self, files, spec, device):
        self.shapes = expected_shapes(spec)
        if spec.text.tied_embeddings:
            del self.shapes[f"{OUTPUT_HEAD}.weight"]

    def __contains__(self, name):
        return name in self.shapes

    def read(self, name, part=None, dim=0):
        whole = torch.empty(self.shapes[name], dtype=torch.bfloat16, device=META)
        return whole if part is None else whole.narrow(dim, part.start if part else 0, len(part))

    def matrix(self, layer, part=None, dim=0, exact=False):
        return self.read(f"{layer}.weight", part, dim).flatten(1)


class RecordedCollectives(list):
    def allreduce(self, tensors):
        return self._record("all_reduce", *tensors)

    def gather(self, outputs, inputs, options):
        assert all(
            (part.shape, part.dtype) == (inputs[0].shape, inputs[0].dtype) for parts in outputs for part in parts
        )
        return self._record("gather", *inputs)

    def broadcast(self, tensors, options):
        return self._record("broadcast", *tensors)

    def _record(self, kind, tensor):
        assert tensor.is_contiguous()  # NCCL requires it
        assert tensor.device == META
        self.append((kind, tuple(tensor.shape), tensor.dtype))
        return SimpleNamespace(wait=lambda: None)


def weightless_rank(monkeypatch, config, rank):
    """A real `Runner` with a GPU's default kernels. Also returns its collectives, and its reads of the device."""
    reads, collectives = [], RecordedCollectives()

    def download(tensor):
        reads.append(tuple(tensor.shape))
        return np.zeros(tensor.shape).tolist()

    monkeypatch.setattr(runner, "Weights", EmptyWeights)
    monkeypatch.setattr(Checkpoint, "weight_files", lambda self: [])
    monkeypatch.setattr(memory, "find_hardware", lambda *args: Hardware(True, 2**40))
    for module in (sampler, runner):
        monkeypatch.setattr(module, "download", download)
    group = Group(rank, config.num_shard, Distributed(collectives, rank, config.num_shard))
    made = runner.Runner(config, group, META)
    made.kernels = load_kernels(DEFAULT_KERNELS)
    return made, collectives, reads


class LiveBytes(TorchDispatchMode):
    """Counts the storage that operators allocate on a device, until it is freed."""

    def __init__(self, device=META):
        super().__init__()
        self.device, self.now, self.peak, self._seen = device, 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(out):
            if isinstance(tensor, torch.Tensor) and tensor.device == self.device:
                storage = tensor.untyped_storage()
                if id(storage) not in given and storage not in self._seen:
                    self._seen.add(storage)
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return out

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
