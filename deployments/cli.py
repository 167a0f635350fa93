"""The `qwen2vl` command."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deployments import plan
from deployments.bench import command as bench
from deployments.bench.measure import BenchError
from deployments.local_ray import loopback_environment, stop_on_signals
from deployments.logs import configure_logging, write_only_json
from deployments.settings import Settings, flag_name, load_settings, read_config_file, variable_name
from engine.errors import SetupError


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    configure_logging()
    try:
        args.run(args)
    except (SetupError, BenchError) as error:
        sys.exit(f"qwen2vl: {error}")
    except KeyboardInterrupt:
        sys.exit(0 if args.run is _serve else 130)  # a signal is how a server is meant to end


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qwen2vl", description="A Ray Serve server for Qwen2-VL.")
    parser.add_argument("--version", action="version", version=version("qwen2vl-serve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser

    _add_settings(command("serve", _serve, "Start the server."))
    planning = command("plan", _plan, "Say whether a model fits on some GPUs. Needs no weights and no GPU.")
    plan.add_arguments(planning)
    _add_settings(planning)
    verify = command("verify", _verify, "Check the server against transformers, on this machine.")
    verify.add_argument("--skip-long-context", action="store_true", help="Leave out the 40,000-token prompt.")
    _add_settings(verify)
    bench.add_arguments(command("bench", bench.run, "Measure any OpenAI-style server."))
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    group.add_argument("--config", type=Path, help="A YAML file of settings. Variables and flags override it.")
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, (), False) else f" Default: {field.default}."
        variable = f" [{variable_name(name)}]" if variable_name(name) else ""
        switch: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL"} if field.annotation is bool else {}
        short = ["-p"] if name == "port" else []
        group.add_argument(*short, flag_name(name), help=f"{field.description}{default}{variable}", **switch)


def _settings(args: argparse.Namespace) -> Settings:
    return load_settings(vars(args), os.environ, read_config_file(args.config) if args.config else {})


def _serve(args: argparse.Namespace) -> None:
    settings = _settings(args)
    if settings.json_output:
        write_only_json()
    stop_on_signals()
    with loopback_environment() as environment:
        os.environ.update(environment)
        from deployments.launcher import run_server  # only now: Ray reads its variables when it is imported

        run_server(settings)


def _plan(args: argparse.Namespace) -> None:
    print(plan.report(plan.make_plan(_settings(args), args.memory), args.json))


def _verify(args: argparse.Namespace) -> None:
    settings = _settings(args)
    stop_on_signals()
    from deployments.verify.command import verify  # slow to import

    if not verify(settings, long_context=not args.skip_long_context):
        sys.exit("qwen2vl: a check failed.")
