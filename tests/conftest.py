import gc
import os
from functools import cache
from pathlib import Path

from tests.startup import sitecustomize  # first, since it speeds up the other imports

# isort: split
import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers or anything else imports Triton

from deployments.cli.verify.reference import Reference
from engine.local import Engine, EngineConfig
from scripts.models.standin import write_standin

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    folders = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks through all the modules


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker gets all the tests of a file, or of the shared server. The engine's are short, so they go last.

    The cluster goes first, beside the API's tests in one process, since it would starve another server's start.
    """
    for item in items:
        item.add_marker(pytest.mark.xdist_group("server" if "server" in item.fixturenames else item.path.stem))
    items.sort(key=lambda item: ("engine" in item.path.parts[-3:], "server" in item.fixturenames))
    items.sort(key=lambda item: item.path.stem != "test_cluster")


def pytest_runtest_teardown(item, nextitem):
    """The shared server stops after its last test, since even an idle Ray takes CPU time from the tests that follow."""
    server = (getattr(item, "funcargs", None) or {}).get("server")
    if server and nextitem and "server" not in nextitem.fixturenames:
        server.process.terminate()


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """The folder of a stand-in checkpoint, by the name of its shape, or the model_type of its family."""

    @cache
    def folder(name):
        out = tmp_path_factory.mktemp(name)
        if name.startswith("qwen"):
            from scripts.models.standin_families import write_family

            write_family(name, out, folder("tiny"))
        else:
            write_standin(name, out)
        return out

    return folder


@pytest.fixture(scope="session")
def tiny(standin):
    return standin("tiny")


@pytest.fixture(scope="session")
def references(standin):
    return cache(lambda name: Reference(standin(name)))


@pytest.fixture(scope="session")
def reference(references):
    return references("tiny")


@pytest.fixture(scope="session")
def make_engine(standin):
    def make(name="tiny", **config):
        return Engine(EngineConfig(str(standin(name)), **{"dtype": "float32"} | config))

    return make


@pytest.fixture(scope="session")
def engine(make_engine):
    return make_engine()


@pytest.fixture(scope="session")
def spec(engine):
    return engine.spec


@pytest.fixture(scope="session")
def pictures():
    """The address of a picture host that `server` may fetch from, and the paths that it was asked for."""
    from tests.support.chats import A
    from tests.support.http import picture_host

    with picture_host({"/a.png": A, "/moved": "/a.png", "/page": b"<html></html>"}) as host:
        yield host


@pytest.fixture(scope="session")
def api(make_engine, pictures):
    """The API with default settings, without Ray. See `tests.support.api`."""
    from tests.support.api import local_api

    with local_api(make_engine(), allowed_media_hosts=pictures[0]) as started:
        yield started


@pytest.fixture(scope="session")
def server(tiny, pictures):
    """One real server, shared. Imported late, so that the engine's tests need neither Ray nor an HTTP client."""
    from deployments.cli.server_process import qwen2vl_serve

    flags = "--num-shard 2 --dtype float32 --max-total-tokens 40960 --cuda-graphs 1,2,4".split()
    with qwen2vl_serve("--model-id", tiny, "--allowed-media-hosts", pictures[0], *flags) as started:
        started.wait_until_healthy()
        yield started
