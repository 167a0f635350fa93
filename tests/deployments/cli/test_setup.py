"""What `qwen2vl serve` does before and around Ray's start. None of these starts Ray."""

import errno
import os
import socket
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from ray.exceptions import GetTimeoutError

from deployments.cli import parser, serve
from deployments.cli.local_ray import loopback_environment
from deployments.cli.server_process import free_port
from deployments.settings import Settings
from engine.errors import SetupError
from tests.support.addresses import has_ipv6

ROOT = Path(__file__).parents[3]


def test_python_m_imports_nothing_from_the_working_directory(tmp_path):
    for name in ("engine", "yaml", "pydantic", "argparse", "secrets"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('The working directory gave {name}.')")
    (tmp_path / "a.yaml").write_text("num_shards: 2")
    command = [sys.executable, "-m", "deployments", "serve", "--config", "a.yaml"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.stderr == "qwen2vl: Unknown YAML key 'num_shards'. Did you mean 'num_shard'?\n"


@pytest.fixture
def refusal(tiny, monkeypatch):
    """Runs `qwen2vl serve` in this process, and returns the message with which it exits."""
    monkeypatch.setattr(parser, "stop_on_signals", lambda: None)
    monkeypatch.setattr(parser, "configure_logging", lambda: None)
    monkeypatch.setattr(serve, "local_ray", lambda variables: pytest.fail("Ray would have started."))

    def run(flags, port):
        with patch.dict(os.environ), pytest.raises(SystemExit, match=r"^qwen2vl: ") as ended:
            parser.main(["serve", "--model-id", str(tiny), "--port", str(port), *flags.split()])
        return ended.value.code

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num-shard 13", "12 query heads"),
        ("--device cuda --num-shard 12", "need as many GPUs"),
        ("--max-input-tokens 100 --max-total-tokens 100", "must be less than"),
        (f"--max-total-tokens {10**12}", "It fits with a shorter context"),
    ],
)
def test_an_impossible_setup_exits_with_the_cause(refusal, flags, cause):
    assert cause in refusal(flags, free_port()).splitlines()[-1]


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1 port {port}" in refusal("", port)


def test_paths_in_variables_lead_to_the_real_home(monkeypatch, tmp_path):
    given = {"HOME": str(tmp_path), "TRITON_CACHE_DIR": "~/t", "XDG_CACHE_HOME": "", "API_KEY": "~/not-a-path"}
    monkeypatch.setattr(os, "environ", given)
    with loopback_environment() as environment:
        seen = given | environment
    assert seen["TRITON_CACHE_DIR"] == str(tmp_path / "t")
    assert seen["XDG_CACHE_HOME"] == str(tmp_path / ".cache")
    assert seen["CUDA_CACHE_PATH"] == str(tmp_path / ".nv/ComputeCache")
    assert seen["API_KEY"] == "~/not-a-path"


@pytest.mark.parametrize(
    "error", [TimeoutError("HTTP proxies not available after 60s."), GetTimeoutError("Traceback:\nGet timed out.")]
)
def test_a_timeout_in_serves_start_ends_in_a_plain_message(tiny, monkeypatch, error):
    def time_out(**options):
        raise error

    monkeypatch.setattr(serve, "local_ray", lambda variables: nullcontext())
    monkeypatch.setattr(serve, "listening_address", lambda host, port: host)
    monkeypatch.setattr(serve.ray, "cluster_resources", lambda: {"CPU": 8})
    monkeypatch.setattr(serve.serve, "start", time_out)
    with pytest.raises(SetupError, match=r"^Ray Serve did not answer: (HTTP .* 60s|Get timed out)\. If this machine"):
        serve.run_server(Settings(model_id=str(tiny), device="cpu"))


@pytest.mark.skipif(not has_ipv6(), reason="This machine has no IPv6.")
def test_the_ipv6_wildcard_needs_the_port_for_ipv4_too():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="Cannot listen on :: port"):
        serve.listening_address("::", taken.getsockname()[1])


def test_without_ipv6_its_wildcard_means_ipv4s(monkeypatch):
    def only_ipv4(family, make=socket.socket):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        return make(family)

    monkeypatch.setattr(socket, "socket", only_ipv4)
    assert serve.listening_address("::", 0) == "0.0.0.0"
    with pytest.raises(SetupError, match="Address family"):
        serve.listening_address("::1", 0)


def test_the_dependencies_admit_the_tested_versions_and_no_later_torch_or_ray():
    lines = (ROOT / "scripts/tested-versions.txt").read_text().splitlines()
    tested = {canonicalize_name(name): Version(at) for name, _, at in (line.partition("==") for line in lines) if at}
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = {canonicalize_name(requirement.name): requirement.specifier for requirement in declared}
    assert [name for name, versions in allowed.items() if tested[name] not in versions] == []
    for name in ("torch", "ray"):
        assert f"{tested[name].major}.{tested[name].minor + 1}" not in allowed[name]
    assert "3.1.5" not in allowed["jinja2"]  # a template could leave its sandbox
