"""Every name that users of a release may rely on. `released.json` lists them, and nothing is ever taken out of it."""

import inspect
import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from deployments.api.routes import create_api
from deployments.app import bind, engine_config
from deployments.cli.parser import build_parser
from deployments.settings import Settings
from deployments.settings.sources import variable_name
from deployments.telemetry.metrics import METRICS

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


@pytest.mark.parametrize("route", RELEASED["routes"])
def test_a_route_keeps_its_fields(route):
    spec, (verb, path) = create_api(SimpleNamespace(settings=Settings()), None).openapi(), route.split()
    schemas, reached = spec["components"]["schemas"], [spec["paths"][path][verb.lower()]]
    for node in reached:  # it grows by the objects that each refers to
        reached += [
            schemas[name] for name in set(re.findall(r"schemas/([\w-]+)", str(node))) if schemas[name] not in reached
        ]
    fields = {
        name
        for node in reached
        for name, field in node.get("properties", {}).items()
        if "Not supported" not in field.get("description", "")
    }
    assert set(RELEASED["routes"][route].split()) <= fields


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    parser = build_parser()._subparsers._group_actions[0].choices[command]
    assert set(RELEASED["flags"][command].split()) <= {flag for a in parser._actions for flag in a.option_strings}


def test_yaml_keys_variables_and_metrics():
    names = RELEASED["settings"].split()
    assert set(names) <= set(Settings.model_fields)
    assert [name for name in names if variable_name(name) != name.upper()] == ["hostname"]
    assert set(RELEASED["metrics"].split()) <= set(METRICS)


def test_the_deployments_keep_their_names(tiny):
    settings = Settings(model_id=str(tiny), device="cpu")
    ingress = bind(settings, engine_config(settings, gpus=0))._bound_deployment
    others = [arg._bound_deployment.name for arg in ingress.init_args if hasattr(arg, "_bound_deployment")]
    assert [ingress.name, *others] == ["Ingress", "Scheduler", "Metrics"]


@pytest.mark.parametrize("path", RELEASED["imports"].split())
def test_an_import_path_still_imports(path):
    assert resolve_name(path)


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_arguments_keep_their_names_and_their_order(name):
    released = RELEASED["arguments"][name].split()
    assert list(inspect.signature(resolve_name(f"engine.local:{name}")).parameters)[: len(released)] == released


@pytest.mark.parametrize("name", RELEASED["programs"].split())
def test_a_program_that_the_docs_named_is_still_there(name):
    file = Path(import_module(name).__file__)
    assert '__name__ == "__main__"' in file.read_text() or file.with_name("__main__.py").exists()


@pytest.mark.parametrize("name", ["scripts.bench_waiting", "scripts.bench_targets"])
def test_a_program_that_has_moved_runs_under_its_old_name(name):
    ran = subprocess.run([sys.executable, "-m", name, "--help"], capture_output=True, cwd=Path(__file__).parents[1])
    assert ran.stdout.startswith(b"usage:"), ran.stderr
