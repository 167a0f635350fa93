"""A real server whose one encoder is lost while it holds a picture."""

from concurrent.futures import ThreadPoolExecutor

from deployments.cli.server_process import qwen2vl_serve
from tests.support.chats import CHATS, B, user
from tests.support.http import assert_served_answer_agrees, wait_for

ENCODED = 'qwen2vl_encoder_images_total{result="encoded"}'


def test_the_pool_encodes_and_its_loss_loses_no_request(tiny, reference):
    with qwen2vl_serve("--model-id", tiny, "--dtype", "float32", "--disaggregated-encoder") as server:
        server.wait_until_serving()
        assert_served_answer_agrees(server, CHATS["one image"], reference)
        wait_for(lambda: server.metrics()[ENCODED] == 1)

        [encoder], queued = server.actors("Encoder"), server.metrics()["qwen2vl_prompt_tokens_total"]
        encoder.suspend()
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(assert_served_answer_agrees, server, user(B, "And this?"), reference)
            wait_for(lambda: server.metrics()["qwen2vl_prompt_tokens_total"] > queued)
            encoder.kill()
        answer.result()
        assert server.metrics()["qwen2vl_resumes_total"] == 0
