"""The published models' configs, and ranks of them whose tensors have shapes but no memory."""

import json
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from engine.core import EngineCore
from engine.kernels import transfer
from engine.kernels.select import CANDIDATES, TRITON, load_kernels
from engine.kernels.triton import layers
from engine.parallel.group import Distributed, Group
from engine.planning.fit import Hardware
from engine.runtime import memory, runner
from engine.scheduling.scheduler import Scheduler
from scripts.gpu_check.checkpoints import write_without_weights
from scripts.gpu_check.random_weights import RandomWeights

META = torch.device("meta")
FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
SIZES = {
    "2B": (1536, 8960, 28, 12, 2, 151936),
    "7B": (3584, 18944, 28, 28, 4, 152064),
    "72B": (8192, 29568, 80, 64, 8, 152064),
}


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


def write_shallow(name, folder, blocks=2):
    """One of the models that `gpu-check` times, with two layers in its decoder and a few `blocks` in its encoder."""
    write_without_weights(name, folder)
    return cut_short(folder, blocks)


def cut_short(folder, blocks=2):
    """A model with linear attention keeps one layer of each kind, and its index gains the name of an MTP head."""
    config = json.loads((folder / "config.json").read_text())
    text, vision = config.get("text_config", config), config["vision_config"]
    text["num_hidden_layers"], vision["depth"] = 2, blocks
    if "linear_num_key_heads" in text:
        text["layer_types"] = ["linear_attention", "full_attention"]
        index = {"weight_map": {"mtp.layers.0.input_layernorm.weight": "absent.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        vision |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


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


def weightless_rank(monkeypatch, config, rank=0, on_launch=lambda kernel, args, settings: None):
    """A real `Runner` with a GPU's default kernels. Also returns its collectives, and its reads of the device.

    A Triton kernel is not run, but given to `on_launch`.
    """
    reads, collectives = [], RecordedCollectives()

    def read(download):
        reads.append(tuple(download._host.shape))
        return np.zeros(download._host.shape, int).tolist()

    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", lambda kernel, *args, **settings: on_launch(kernel, args, settings))
    for check in ("linear_problem", "experts_problem", "fp8_activations_problem"):  # they need values
        monkeypatch.setattr(layers, check, lambda *args: None)
    monkeypatch.setattr(memory, "find_hardware", lambda *args: Hardware(True, 2**40))
    monkeypatch.setattr(transfer.Download, "read", read)
    monkeypatch.setenv("QWEN2VL_TUNING", "0")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "no card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    group = Group(rank, config.num_shard, Distributed(collectives, rank, config.num_shard))
    made = runner.Runner(config, group, META, weights=RandomWeights)
    made.kernels = load_kernels(dict.fromkeys(CANDIDATES, TRITON))
    made.allocate(config.limits(made.spec, 50_000))
    return made, collectives, reads


def core_over(rank):
    """The real step loop, over one such rank."""
    return EngineCore(Scheduler(rank.limits), SimpleNamespace(submit=rank.launch))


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
