"""Several pods with one cache folder."""

import fcntl
from pathlib import Path

import pytest

from engine.kernels.native import compiler


def test_without_locks_a_library_that_another_pod_has_finished_is_left_in_place(tmp_path, monkeypatch):
    def no_locks(*args):
        raise OSError("No locks available")

    def run(command):
        if "-shared" in command:
            scratch = Path(command[-1])
            scratch.write_text("ours")
            scratch.with_name(scratch.name.split(".")[0] + ".so").write_text("theirs")
        return ""

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(compiler, "_run", run)
    assert compiler.compiled([], tmp_path, Path.read_text) == "theirs"
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".lock", ".so"]


def test_triton_works_on_its_own_copy_of_what_another_pod_compiled(tmp_path, monkeypatch):
    cache = pytest.importorskip("triton.runtime.cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "shared"))
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:RemoteCacheManager")
    monkeypatch.setenv("TRITON_REMOTE_CACHE_BACKEND", "engine.kernels.triton.shared_cache:SharedFolder")

    def pod(name):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / name))
        return cache.get_cache_manager("ab" * 32)

    files, first = {"k.json": b"{}", "k.cubin": b"code"}, pod("first")
    assert not first.get_group("k.json")
    first.put_group("k.json", {name: first.put(data, name) for name, data in files.items()})
    found = {name: Path(path) for name, path in pod("second").get_group("k.json").items()}
    assert {name: path.read_bytes() for name, path in found.items()} == files
    assert all(path.is_relative_to(tmp_path / "second") for path in found.values())

    next((tmp_path / "shared").rglob("k.cubin")).unlink()
    assert not pod("third").get_group("k.json")
