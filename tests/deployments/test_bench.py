import json

import pytest

from deployments.bench.measure import Timing, summarize
from deployments.cli import main
from deployments.server_process import free_port


def test_the_arithmetic():
    summary = summarize([Timing(0, 1, 3, 10, 5), Timing(1, 4, 5, 30, 11)])
    assert (summary.first_token_ms, summary.per_token_ms) == (2000, (500 + 100) / 2)
    assert (summary.tokens_per_second, summary.prompt_tokens) == (16 / 5, 20)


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
