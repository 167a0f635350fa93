import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from deployments.app import engine_config
from deployments.cli import parser
from deployments.cli.verify import chats, command
from deployments.cli.verify.judge import ask_engine, judge
from deployments.cli.verify.reference import Reference
from deployments.telemetry.status import ShardStarted
from engine.local import Engine
from engine.prompt import builder
from tests.support.api import local_api


def results(output):
    return dict(re.findall(r"^(Kernels|Text|One image|Several images|Fault \d).*?  (pass|FAIL|not run)", output, re.M))


def test_a_sound_server_passes(tiny):
    flags = ["--model-id", tiny, "--dtype", "bfloat16", "--max-total-tokens", "8192"]
    verify = [sys.executable, "-m", "deployments", "verify", *flags]
    ended = subprocess.run(verify, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    rows = results(ended.stdout)
    assert rows.pop("Fault 2") == "not run"
    assert list(rows.values()) == ["pass"] * 8


def test_a_planted_wrong_position_fails(tiny, monkeypatch, capsys):
    def wrong(length, spans, times, right=builder.mrope_positions):
        positions = right(length, spans, times)
        for span in spans[1:]:
            positions[span.start : span.end, 2] += 1
        return positions

    @contextmanager
    def faulty_server(*flags, variables):
        """The server that the flags describe, but in this process. The test above starts the real one."""
        settings = parser._settings(parser.build_parser().parse_args(["serve", *map(str, flags)]))
        config = engine_config(settings, gpus=0)
        shards = [ShardStarted(0, "any", config.graph_sizes(), kernel_fell_back=False, graph_fell_back=False)]
        with monkeypatch.context() as planted, local_api(Engine(config), **settings.model_dump()) as api:
            planted.setattr(builder, "mrope_positions", wrong)
            yield SimpleNamespace(url=api.url, wait_until_healthy=lambda **_: None, reported=lambda kind: shards)

    monkeypatch.setattr(command, "qwen2vl_serve", faulty_server)
    monkeypatch.setattr(parser, "stop_on_signals", lambda: None)
    monkeypatch.setattr(parser, "configure_logging", lambda: None)
    with pytest.raises(SystemExit, match="qwen2vl: a check failed"):
        parser.main(["verify", "--model-id", str(tiny), *"--device cpu --dtype float32 --skip-long-context".split()])
    rows = results(capsys.readouterr().out)
    assert [check for check, result in rows.items() if result == "FAIL"] == ["Several images", "Fault 3", "Fault 5"]


def test_a_wrong_position_fails_in_bfloat16_too(make_engine, tiny, monkeypatch):
    engine, right = make_engine(dtype="bfloat16"), builder.mrope_positions
    sound = ask_engine(engine, chats.AGREEMENT["One image"])
    monkeypatch.setattr(builder, "mrope_positions", lambda *args: right(*args)[:, [0, 2, 1]].copy())
    groups = {"sound": sound, "swapped": ask_engine(engine, chats.AGREEMENT["One image"])}
    assert [row.result for row in judge(groups, tiny, engine.spec, torch.bfloat16, "cpu")] == ["pass", "FAIL"]


def test_the_streamed_reference_equals_what_generate_computes(tiny, reference):
    for chat in (chats.ONE_IMAGE_TWICE, chats.digits(9)):
        options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        generated = reference.model.generate(**reference.inputs(chat), **options)
        answer = generated.sequences[0, -len(generated.logits) :].tolist()
        streamed = Reference(tiny, streamed=True).logprobs(chat, answer)
        torch.testing.assert_close(streamed, torch.cat(generated.logits).log_softmax(-1), atol=1e-4, rtol=0)
