"""Decides which of the adapters that were loaded while serving have the shards' LoRA slots."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from engine.errors import RequestError
from engine.scheduling.sequence import Sequence
from engine.types import AdapterLoad


@dataclass
class _Slot:
    index: int
    reading: bool = True  # whether the shards are still reading its adapter


class AdapterSlots:
    """A cache of adapters. A request is held here until its adapter has a slot, so it delays no one in the queue.

    A request that has passed keeps its slot until it ends, even while it waits or is preempted. If every slot is in
    use, the oldest held request closes one to later requests, so that it gets its turn.
    """

    def __init__(self, count: int) -> None:
        self._count, self._free = count, list(reversed(range(count)))
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # by the adapter's key, least recently used first
        self.held: dict[str, Sequence] = {}  # oldest first

    def hold(self, sequence: Sequence) -> None:
        if not self._count:
            raise RequestError("This replica takes no adapters while it serves (--allow-runtime-lora-updating).")
        self.held[sequence.id] = sequence

    def place(self, keys_in_use: Callable[[], set[str | None]]) -> tuple[list[Sequence], list[AdapterLoad]]:
        """Returns the sequences that may now join the queue, and the adapters that the shards must read.

        Each of those reads must be reported to `loaded` or to `failed`.
        """
        in_use, passed, loads = cache(keys_in_use), [], []
        wanted: set[str] = set()  # keys that keep their slots for a sequence earlier in this pass
        closed: set[str] = set()  # keys whose slots an earlier sequence is waiting to take over
        slotless: set[str] = set()

        def busy(key: str) -> bool:
            return key in wanted or self._slots[key].reading or key in in_use()

        for sequence in sorted(self.held.values(), key=lambda sequence: sequence.request.priority):
            stored = sequence.request.stored_adapter
            assert stored
            if (key := stored.key) in slotless:
                continue
            if key not in self._slots:
                if not self._free:
                    victim = min((other for other in self._slots if other not in closed), key=busy, default=None)
                    if victim is None or busy(victim):
                        closed.update([victim] if victim else [])
                        slotless.add(key)
                        continue
                    self._free.append(self._slots.pop(victim).index)
                self._slots[key] = _Slot(self._free.pop())
                loads.append(AdapterLoad(self._slots[key].index, stored))
            if key not in closed:
                wanted.add(key)
                if not self._slots[key].reading:
                    passed.append(self._pass(sequence, key))
        return passed, loads

    def loaded(self, load: AdapterLoad) -> list[Sequence]:
        """Returns all the sequences that wait for this adapter. They go together, so that they share the batch."""
        key = load.adapter.key
        self._slots[key].reading = False
        return [self._pass(sequence, key) for sequence in self._waiting_for(key)]

    def failed(self, load: AdapterLoad) -> list[str]:
        """Drops the requests that wait for this adapter, and returns their ids. The next one has it read again."""
        self._free.append(self._slots.pop(load.adapter.key).index)
        return [self.held.pop(sequence.id).id for sequence in self._waiting_for(load.adapter.key)]

    def _waiting_for(self, key: str) -> list[Sequence]:
        return [sequence for sequence in self.held.values() if sequence.request.adapter == key]

    def _pass(self, sequence: Sequence, key: str) -> Sequence:
        self._slots.move_to_end(key)
        return self.held.pop(sequence.id)
