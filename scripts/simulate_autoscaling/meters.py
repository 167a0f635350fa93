"""A real `LoadMeter` on each simulated replica. It hears of every request, but not of every step.

The prompts that a replica admits in one second are one step, and there is one decode step for each report.
"""

import numpy as np
from ray.serve._private.common import ReplicaID

from engine.scheduling.load import Load, LoadMeter
from scripts.simulate_autoscaling.controller import DEPLOYMENT
from scripts.simulate_autoscaling.fleet import (
    LIMITS,
    LOAD_SECONDS,
    PREFILL_SECONDS,
    VISION_SECONDS,
    Admitted,
    Fleets,
    Indices,
)
from scripts.simulate_autoscaling.traffic import PROMPT, VISION, Array


class Meters:
    """Only the first `count` fleets are metered, as Ray's policy needs no meter."""

    def __init__(self, fleets: Fleets, count: int) -> None:
        self._fleets, self._size, self._now = fleets, count * fleets.most, 0.0
        self._ids = [ReplicaID(str(replica), DEPLOYMENT) for replica in range(self._size)]
        self._meters: dict[int, LoadMeter] = {}

    def record(self, now: float, routed: tuple[Indices, Array], admitted: Admitted) -> None:
        """The second that ends at `now`."""
        self._now = now
        for replica in np.flatnonzero(self._fleets.ready_at[: self._size] == now - 1).tolist():
            self._meters[replica] = LoadMeter(LIMITS, LOAD_SECONDS, lambda: self._now)
        replicas, requests = routed
        own = replicas < self._size
        for replica, prompt, vision in zip(
            replicas[own].tolist(), requests[PROMPT, own].tolist(), requests[VISION, own].tolist(), strict=True
        ):
            self._meters[replica].arrived(prompt, vision)

        prompts, visions = (np.bincount(admitted.replicas, admitted.requests[row]) for row in (PROMPT, VISION))
        replicas = np.flatnonzero(prompts[: self._size])
        prompts, visions = prompts[replicas], visions[replicas]
        encoding = visions * VISION_SECONDS
        seconds = self._fleets.step_seconds[replicas] + prompts * PREFILL_SECONDS + encoding
        steps = np.stack([seconds, encoding, prompts, visions], axis=1)
        for replica, step in zip(replicas.tolist(), steps.tolist(), strict=True):
            self._meters[replica].stepped(*step)

    def read(self) -> list[dict[ReplicaID, Load]]:
        """Each fleet's reports."""
        fleets = self._fleets
        replicas = np.flatnonzero(fleets.serving(self._now - 1)[: self._size])
        steps, occupancies = fleets.step_seconds[replicas].tolist(), fleets.occupancies(self._now, replicas)
        loads: list[dict[ReplicaID, Load]] = [{} for _ in range(fleets.count)]
        for replica, step, occupancy in zip(replicas.tolist(), steps, occupancies, strict=True):
            if occupancy.running:
                self._meters[replica].stepped(step, 0.0, 0, 0)
            loads[replica // fleets.most][self._ids[replica]] = self._meters[replica].read(occupancy)
        return loads
