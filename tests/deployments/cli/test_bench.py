import asyncio
import json
from functools import partial

import httpx
import numpy as np
import pytest

from deployments.cli.bench.load import make_prompts
from deployments.cli.bench.measure import BenchError, RequestTimes, Target, measure, rate_while_all_decode, summarize
from deployments.cli.parser import main
from deployments.cli.server_process import free_port


def test_the_arithmetic():
    summary = summarize([RequestTimes(0, 1, 3, 10, 5), RequestTimes(1, 4, 5, 30, 11)])
    assert (summary.first_token_ms, summary.per_token_ms) == (2000, (500 + 100) / 2)
    assert (summary.tokens_per_second, summary.prompt_tokens) == (16 / 5, 20)


def test_the_decoding_rate_leaves_out_the_time_before_all_have_begun():
    stalled = RequestTimes(0, 1, 13, 0, 5, None, (1, 10, 11, 12, 13))
    late = RequestTimes(0, 10, 14, 0, 9, None, (10, 11, 12, 13, 14))  # two tokens in a chunk
    assert rate_while_all_decode([stalled, late]) == 1 + 2
    with pytest.raises(BenchError, match="never all decoded"):
        rate_while_all_decode([RequestTimes(0, 1, 2, 0, 5), late])


def test_no_two_prompts_share_a_first_page(reference):
    prompts = make_prompts(100, 4, None, np.random.default_rng(0))
    pages = reference.inputs(*(prompt.chat() for prompt in prompts))
    rows = zip(pages["input_ids"], pages["attention_mask"].bool(), strict=True)
    assert len({tuple(ids[real][:16].tolist()) for ids, real in rows}) == 100


@pytest.mark.parametrize(("details", "cached"), [({"cached_tokens": 16}, 16), (None, None)])
def test_another_servers_stream(monkeypatch, details, cached):
    chunks = [
        {"choices": [{"delta": {"role": "assistant", "content": None}}]},
        {"choices": [{"delta": {"reasoning_content": "a"}}]},
        {"choices": [{"delta": {"content": "b"}}]},
        {"choices": [{"delta": None, "finish_reason": "length"}]},
        {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 2, "prompt_tokens_details": details}},
    ]
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=stream))
    monkeypatch.setattr(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport))
    prompts = make_prompts(1, 1, None, np.random.default_rng(0))
    [timing] = asyncio.run(measure(Target("http://127.0.0.1/v1", "model"), prompts, 1, 2))
    assert (len(timing.chunk_times), summarize([timing]).cached_tokens) == (2, cached)


def test_against_a_real_server(server, capsys):
    main(["bench", "--url", server.url, *"--concurrency 1,2 --max-tokens 5 --image-size 560x560 --json".split()])
    rows = json.loads(capsys.readouterr().out)
    assert [(row["load"], row["concurrency"], row["requests"], row["output_tokens"]) for row in rows] == [
        (load, concurrency, 3 * concurrency, 5) for load in ("text", "image") for concurrency in (1, 2)
    ]
    assert rows[2]["prompt_tokens"] - rows[0]["prompt_tokens"] == pytest.approx(400, abs=40)


def test_failures_are_explained(server):
    with pytest.raises(SystemExit, match=r"answered 400.*max-total-tokens"):
        main(["bench", "--url", f"{server.url}/v1/", "--max-tokens", "99999"])
    with pytest.raises(SystemExit, match="connection"):
        main(["bench", "--url", f"http://127.0.0.1:{free_port()}"])
