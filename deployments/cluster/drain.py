"""A model pod's `preStop` hook, for replicas that span pods: `python -m deployments.cluster.drain`.

Serve starts a replacement for a replica whose own node drains, but does not look at the nodes of its shards. So a pod
that is about to stop also drains the node of each scheduler that has a shard in it. Ray cannot undo a drain, and that
node ends once it is idle. That suits only nodes which are made on demand, so the server never does this by itself.
"""

import os
import time

from ray._private.internal_api import get_state_from_address
from ray._private.ray_constants import RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]


def drain_with_schedulers(address: str, pod: str) -> None:
    gcs = GcsClient(address=address)
    nodes = {node_id.hex(): node for node_id, node in gcs.get_all_node_info().items() if node.state == node.ALIVE}
    own = {node_id for node_id, node in nodes.items() if node.instance_id == pod}
    groups = get_state_from_address(address).placement_group_table().values()
    placed = [group["bundles_to_node_id"] for group in groups if group["state"] == "CREATED"]
    schedulers = {bundles[0] for bundles in placed if own.intersection(bundles.values())}
    deadline_ms = int(1000 * (time.time() + RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S))
    for node_id in (*own, *(schedulers - own)):  # its own first, so that no part of the replacement lands there
        if node_id in nodes and not nodes[node_id].is_head_node:
            gcs.drain_node(node_id, DRAIN_NODE_REASON_PREEMPTION, f"The pod {pod} is stopping.", deadline_ms)


if __name__ == "__main__":
    drain_with_schedulers(os.environ["RAY_ADDRESS"], os.environ["RAY_CLOUD_INSTANCE_ID"])  # KubeRay sets both
