"""A real server, whose model comes from a pretend Hub that fails, moves its branch and then hangs."""

import httpx

from deployments.cli.server_process import alive, qwen2vl_serve
from scripts.models.mock_hub import MockHub
from tests.support.chats import CHATS
from tests.support.checkpoints import rewritten, tensors_of
from tests.support.http import assert_served_answer_agrees, wait_for

REPO = "someone/model"


def test_every_process_and_a_later_replica_use_the_first_commit(tiny, reference, tmp_path):
    other = rewritten(tiny, tmp_path / "other", {name: -tensor for name, tensor in tensors_of(tiny).items()})
    with MockHub() as hub:
        commit = hub.push(REPO, tiny)
        hub.failures = 3  # as many as used to fail a deployment for good
        with qwen2vl_serve("--model-id", REPO, "--dtype", "float32", variables=hub.environment(tmp_path)) as server:
            wait_for(lambda: any("/resolve/" in request for request in hub.requests), every=0.02)
            hub.push(REPO, other)
            server.wait_until_serving()
            assert server.log.count(f"The Hub did not give {REPO}") == 3
            assert "Started in " in server.log
            wait_for(lambda: "The replica started in " in server.log)

            hub.hang_rate, hub.requests = 1, []
            [shard] = server.shards()
            shard.kill()
            wait_for(lambda: set(alive(server.shards())) - {shard})
            server.wait_until_healthy()
            assert_served_answer_agrees(server, CHATS["text"], reference)
            info = httpx.get(f"{server.url}/info").json()
            assert (info["model_id"], info["model_sha"], hub.requests) == (REPO, commit, [])
