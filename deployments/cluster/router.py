"""The request router that Serve runs in each ingress, for the calls to the scheduler deployment."""

import asyncio
from itertools import count
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.cluster.affinity import Candidate, Sightings, choose


class PrefixRouter(RequestRouter):
    """Reads a call's `model` and `pieces` arguments, and each replica's `record_routing_stats`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sightings = Sightings()
        self._by_hash = False
        self._probes = count()

    def initialize_state(self, **kwargs: Any) -> None:
        self._by_hash = kwargs.get("by_hash", False)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        # This lets the request just routed be sent and counted before this one is placed.
        await asyncio.sleep(0)
        asked = pending_request.kwargs if pending_request else {}
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Serve would spin while none can take it
        replicas = {
            replica.replica_id.unique_id: replica
            for replica in self.select_available_replicas() or self.curr_replicas.values()
            if replica.routing_stats.get("model") in (None, asked.get("model"))
        }
        if not replicas:
            return []
        # This is a probe. Probes take the replicas in turn, so that a second one avoids a frozen replica.
        if "pieces" not in asked:
            turn, ring = next(self._probes) % len(replicas), list(replicas.values())
            return [[ring.pop(turn)], ring]
        candidates = [
            Candidate(
                name,
                self.replica_queue_len_cache.get(replica.replica_id) or 0,
                replica.routing_stats.get("backlog_seconds", 0),
            )
            for name, replica in replicas.items()
        ]
        first = replicas.pop(choose(candidates, asked["pieces"], self._sightings, self._by_hash))
        return [[first], list(replicas.values())]  # Serve tries the rest if the first does not answer

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._sightings.add(pending_request.kwargs.get("pieces", ()), replica_id.unique_id)
