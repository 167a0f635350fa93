import os
import subprocess
import time
from functools import partial
from multiprocessing import get_context

import psutil
import pytest
import torch

from deployments.cli.server_process import alive
from scripts.gpu_check.isolation import run_apart
from tests.support.bare_python import write_bare_python
from tests.support.http import wait_for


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
    ended = gpu_check(python, "--device", "cpu", "--only", "Qwen3.5 on two ranks", "--bench", "3.5-tiny")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "two ranks over gloo" in ended.stdout
    assert "Decoding one request" in ended.stdout
    assert "One layer's delta rule" in ended.stdout
    assert "times as fast" in ended.stdout


def hang_beside_a_rank(path):
    rank = get_context("spawn").Process(target=time.sleep, args=(600,))
    rank.start()
    path.write_text(str(rank.pid))
    rank.join()
    time.sleep(600)


def test_a_part_that_hangs_fails_and_leaves_no_rank_behind(tmp_path):
    [row] = run_apart("hang", partial(hang_beside_a_rank, tmp_path / "pid"), seconds=2)
    assert (row.result, row.note) == ("FAIL", "it took over 2 s")
    wait_for(lambda: not alive([p for p in psutil.process_iter() if p.pid == int((tmp_path / "pid").read_text())]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(python):
    ended = gpu_check(python, "--bench")
    assert ended.returncode == 0, ended.stdout + ended.stderr
