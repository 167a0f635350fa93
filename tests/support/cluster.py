"""A Ray cluster of several nodes on loopback. It lives in a child process, which gets Ray's variables in time."""

import signal
import subprocess
import sys
import tempfile
import xmlrpc.client
import xmlrpc.server
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from deployments.cli.server_process import free_port, running
from tests.support.http import wait_for


@contextmanager
def cluster(variables=None):
    """Yields the `Server` that its application will be, and a proxy of `Nodes`."""
    port, control = free_port(), free_port()
    with running([sys.executable, "-m", __name__, str(port), str(control)], port, variables) as server:
        nodes = xmlrpc.client.ServerProxy(f"http://127.0.0.1:{control}", allow_none=True)

        def listening():
            with suppress(ConnectionError):
                return nodes.ready()

        wait_for(listening)
        yield server, nodes


class Nodes:
    def __init__(self, port):
        from ray.cluster_utils import Cluster

        self._port, self._cluster, self._nodes = port, Cluster(), {}

    def ready(self):
        return True

    def add(self, resources):
        """The first is the head. Returns the node's id."""
        sizes = {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0), "object_store_memory": 10**8}
        node = self._cluster.add_node(resources=resources, include_dashboard=False, **sizes)
        self._nodes[node.node_id] = node
        return node.node_id

    def remove(self, node_id):
        self._cluster.remove_node(self._nodes.pop(node_id), allow_graceful=False)

    def deploy(self, config):
        """The nodes share one address, so there is room for only one proxy."""
        config |= {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": self._port}}
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            yaml.safe_dump(config, file)
            serve = Path(sys.executable).with_name("serve")
            subprocess.run([serve, "run", "--non-blocking", "--address", self._cluster.address, file.name], check=True)

    def address(self):
        return self._cluster.address

    def placement_groups(self):
        """The state of each that there has ever been."""
        return [group["state"] for group in self._connected().util.placement_group_table().values()]

    def _connected(self):
        import ray

        if not ray.is_initialized():
            ray.init(self._cluster.address)
        return ray

    def _application(self):
        from ray import serve

        self._connected()
        return serve.context._get_global_client().get_serve_details()["applications"]["qwen2vl"]

    def replicas(self, deployment):
        """The node of each running replica."""
        replicas = self._application()["deployments"][deployment]["replicas"]
        return [replica["node_id"] for replica in replicas if replica["state"] == "RUNNING"]

    def status(self):
        """The application's status, and all of Serve's messages about it."""
        application = self._application()
        parts = [application, *application["deployments"].values()]
        return application["status"].value, ascii([part.get("message") for part in parts])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that Ray's exit handlers end the nodes
    with xmlrpc.server.SimpleXMLRPCServer(("127.0.0.1", int(sys.argv[2])), logRequests=False, allow_none=True) as rpc:
        rpc.register_instance(Nodes(int(sys.argv[1])))
        rpc.serve_forever()
