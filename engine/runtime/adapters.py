"""Fills a rank's LoRA slots while it serves: `read` prepares an adapter on the host, and `install` copies it in."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch

from engine.checkpoint.layout import adaptable_layers
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.stored_adapters import read_stored
from engine.config import EngineConfig
from engine.kernels.precision import Precision
from engine.layers.lora import LoraSlots, SlotWeights
from engine.types import AdapterLoad, NewRequest


class _Staged(NamedTuple):
    slot: int
    values: torch.Tensor  # the slot's part of every matmul, end to end


class AdapterLoader:
    """The slots' memory is allocated with the model and only ever written in place, so graphs stay valid.

    `engine.scheduling.adapters` decides which adapter each slot holds.
    """

    def __init__(self, config: EngineConfig, spec: ModelSpec, precision: Precision) -> None:
        self._spec, self._precision = spec, precision
        self.slots = LoraSlots(config.lora_slots, config.max_lora_rank, frozenset(adaptable_layers(spec)))
        # Empty slots have names too, so that dummy runs and graph capture take the path with adapters.
        self.initial_names = (*spec.adapters, *(f"\0slot {slot}" for slot in range(self.slots.count)))
        self._staged: dict[str, _Staged] = {}  # by key

    def read(self, load: AdapterLoad) -> None:
        """It touches nothing that a step uses, so it may run on another thread, one call at a time."""
        for key, staged in list(self._staged.items()):
            if staged.slot == load.slot:  # its requests left before they ran
                self._staged.pop(key, None)
        rank, device = self.slots.rank, self._precision.device
        adapter, on_gpu = read_stored(load.adapter, self._spec, rank), device.type == "cuda"
        size = sum(weights.down.numel() + weights.up.numel() for weights in self.slots.weights) // self.slots.count
        with torch.cuda.device(device) if on_gpu else nullcontext():  # a new thread would open a context on card 0
            values = torch.zeros(size, dtype=self._precision.dtype, device="cpu", pin_memory=on_gpu)
        for weights, down, up in self._parts(values):
            for index, name in enumerate(weights.fused.names):
                if update := adapter.get(name):
                    channels = slice(index * rank, index * rank + update.rank)
                    down[channels], up[:, channels] = weights.fused.factors(name, update)
        self._staged[load.adapter.key] = _Staged(load.slot, values)

    def install(self, admitted: list[NewRequest], numbers: dict[str | None, int]) -> None:
        """Copy in the adapters that these requests are the first to use, and give them their slots' `numbers`.

        The copies are queued behind the earlier steps, which may still read what the slots held. None waits.
        """
        for key in (new.adapter for new in admitted):
            if key is None or not (staged := self._staged.get(key)):
                continue
            for weights, down, up in self._parts(staged.values):
                channels = slice(staged.slot * len(down), (staged.slot + 1) * len(down))
                weights.down[channels].copy_(down, non_blocking=True)
                weights.up[:, channels].copy_(up, non_blocking=True)
            number = len(self._spec.adapters) + 1 + staged.slot
            for old in [old for old in numbers if numbers[old] == number]:
                del numbers[old]
            numbers[key] = number
            del self._staged[key]

    def _parts(self, values: torch.Tensor) -> Iterator[tuple[SlotWeights, torch.Tensor, torch.Tensor]]:
        """Each matmul's weights, with its down [channels, width] and its up [height, channels] within `values`."""
        end = 0
        for weights in self.slots.weights:
            channels, width, height = len(weights.down) // self.slots.count, weights.fused.width, len(weights.up)
            start, middle, end = end, end + channels * width, end + channels * (width + height)
            yield weights, values[start:middle].view(channels, width), values[middle:end].view(height, channels)
