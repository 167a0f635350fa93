import os
import subprocess
import sys

import pytest
import torch

# None in sys.modules makes an import fail.
BLOCK = """
import sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "fastapi", "psutil", "msgpack", "pytest", "openai"]))
"""


def gpu_check(tmp_path, *flags):
    (tmp_path / "sitecustomize.py").write_text(BLOCK)
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    return subprocess.run(["scripts/gpu-check", *flags], env=environment, capture_output=True, text=True, timeout=900)


def test_the_script_runs_without_ray_when_rehearsed_on_a_cpu(tmp_path):
    ended = gpu_check(tmp_path, "--device", "cpu", "--only", "ranks", "--bench", "tiny")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "Two ranks over gloo" in ended.stdout
    assert ended.stdout.count("times as fast") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    ended = gpu_check(tmp_path, "--bench")
    assert ended.returncode == 0, ended.stdout + ended.stderr
