import os
import re
import subprocess
import sys

import torch

from deployments.cli.verify import chats
from deployments.cli.verify.judge import ask_engine, judge
from deployments.cli.verify.reference import Reference
from engine.prompt import builder

# Python imports a module of this name as it starts, so the fault is in Ray's processes too.
WRONG_POSITION = """
import sys
if any("default_worker" in argument for argument in sys.orig_argv):
    from engine.prompt import builder

    def wrong(length, spans, times, right=builder.mrope_positions):
        positions = right(length, spans, times)
        for span in spans[1:]:
            positions[span.start : span.end, 2] += 1
        return positions

    builder.mrope_positions = wrong
"""


def verify(*flags, **variables):
    command = [sys.executable, "-m", "deployments", "verify", *map(str, flags)]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    rows = re.findall(r"^(Kernels|Text|One image|Several images|Fault \d).*?  (pass|FAIL|not run)", ended.stdout, re.M)
    return ended, dict(rows)


def test_a_sound_server_passes(tiny):
    ended, rows = verify("--model-id", tiny, "--dtype", "bfloat16", "--max-total-tokens", 8192)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert rows.pop("Fault 2") == "not run"
    assert list(rows.values()) == ["pass"] * 8


def test_a_planted_wrong_position_fails(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_POSITION)
    flags = ["--model-id", tiny, "--dtype", "float32", "--skip-long-context"]
    ended, rows = verify(*flags, PYTHONPATH=os.pathsep.join([str(tmp_path), os.getcwd()]))
    assert ended.returncode == 1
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
