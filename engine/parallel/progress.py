"""Counting the blocks of the model that a rank has finished, so that a long step can be told from a stuck one."""

import threading
from collections import deque

import torch

_BLOCKS_PER_EVENT = 8


class BlockCounter:
    """A GPU lags behind its host, so there a block counts only once a CUDA event queued after it has completed."""

    def __init__(self) -> None:
        self._queued = self._finished = 0
        self._events: deque[tuple[torch.cuda.Event, int]] = deque()
        self._lock = threading.Lock()

    def mark(self, output: torch.Tensor) -> None:
        """Record that a block has been launched."""
        self._queued += 1
        if not output.is_cuda:
            self._finished = self._queued
        elif self._queued % _BLOCKS_PER_EVENT == 0 and not torch.cuda.is_current_stream_capturing():
            self.finished()  # so that the events do not pile up
            event = torch.cuda.Event()
            event.record()
            self._events.append((event, self._queued))

    def finished(self) -> int:
        """Returns how many blocks have finished. Any thread may call it."""
        with self._lock:
            while self._events and self._events[0][0].query():
                self._finished = self._events.popleft()[1]
            return self._finished
