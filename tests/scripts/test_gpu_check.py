import os
import subprocess

import pytest
import torch

from tests.support.bare_python import write_bare_python


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return write_bare_python(tmp_path_factory.mktemp("bare"))


def gpu_check(python, *flags):
    environment = os.environ | {"PYTHON": str(python)}
    return subprocess.run(["scripts/gpu-check", *flags], env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("package", ["ray", "pillow_heif", "llguidance", "av", "fastapi", "bitsandbytes", "peft"])
def test_the_bare_python_lacks_the_projects_other_packages(python, package):
    ended = subprocess.run([python, "-c", f"import {package}"], capture_output=True, text=True)
    assert "ModuleNotFoundError" in ended.stderr


def test_the_script_runs_on_a_cpu_with_only_torch_triton_and_transformers(python):
    ended = gpu_check(python, "--device", "cpu", "--only", "ranks", "--bench", "tiny")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "Two ranks over gloo" in ended.stdout
    assert "Decoding one request" in ended.stdout
    assert "times as fast" in ended.stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(python):
    ended = gpu_check(python, "--bench")
    assert ended.returncode == 0, ended.stdout + ended.stderr
