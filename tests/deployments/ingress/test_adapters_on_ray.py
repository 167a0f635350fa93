"""Adapters that are loaded into a real server, with two ingresses and two replicas."""

import shutil

from deployments.cli.server_process import qwen2vl_serve
from tests.support.adapters import KEY, AdapterClient, merged, write_adapter
from tests.support.chats import CHATS
from tests.support.http import sampled, wait_for


def test_a_stream_keeps_its_adapter_through_a_reload_and_the_loss_of_its_replica(tiny, tmp_path):
    folder, flags = tmp_path / "mine", "--dtype float32 --min-replicas 2 --min-ingress-replicas 2".split()
    flags += ["--model-id", tiny, "--allowed-lora-path", tmp_path]
    with (
        qwen2vl_serve(*flags, variables={"API_KEY": KEY, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server,
        AdapterClient(server.url) as client,
    ):
        write_adapter(tiny, folder, target_modules="all-linear")
        newer = merged(tiny, write_adapter(tiny, tmp_path / "newer", target_modules=["q_proj", "qkv"]))
        server.wait_until_serving()
        client.load("mine", folder).raise_for_status()
        request, shards = sampled(seed=1, max_tokens=500), server.shards()
        calm = client.ask("mine", **request).json()["choices"][0]["message"]["content"]

        def reload_and_kill():
            for shard in shards:
                shard.suspend()  # so that the stream cannot end first
            shutil.copytree(tmp_path / "newer", folder, dirs_exist_ok=True)
            client.load("mine", folder, load_inplace=True).raise_for_status()
            shutil.rmtree(folder)
            for shard in shards:  # both, so that a replica which starts after the reload must read the old adapter
                shard.kill()

        assert client.streamed_text("mine", request, reload_and_kill) == calm
        for _ in range(6):  # Serve's proxy picks an ingress at random
            client.assert_agrees("mine", CHATS["one image"], newer)
        wait_for(lambda: server.metrics()["qwen2vl_resumes_total"], 30)  # the other ingress reports once a second
        client.unload("mine").raise_for_status()
        assert {client.ask("mine").status_code for _ in range(6)} == {404}
