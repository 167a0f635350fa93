"""The `qwen2vl` command."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from deployments.cli import batch, plan
from deployments.cli.bench.command import add_bench_arguments, run_bench
from deployments.cli.bench.measure import BenchError
from deployments.cli.local_ray import loopback_environment, stop_on_signals
from deployments.cli.quick_imports import quick_imports
from deployments.settings import Settings
from deployments.settings.definition import JSON_SETTINGS, flag_name
from deployments.settings.redaction import name_only, without_secrets
from deployments.settings.sources import read_config_file, read_launch, variable_name
from deployments.settings.tgi_flags import add_tgi_flags, use_hub_cache
from deployments.settings.vllm_syntax import add_vllm_flags, plain_flags
from deployments.telemetry.logs import configure_logging, write_only_json
from deployments.telemetry.stages import Stages
from engine.errors import SetupError

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {"port": ["-p"], "graceful_termination_timeout": ["-g"]}


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    configure_logging()
    try:
        args.run(args)
    except (SetupError, BenchError) as error:
        sys.exit(f"qwen2vl: {without_secrets(str(error))}")
    except KeyboardInterrupt:
        sys.exit(0 if args.run is _serve else 130)  # a signal is how a server is meant to end


class _Parser(argparse.ArgumentParser):
    """Its errors never quote a value that has no flag before it, since that value may be an API key."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if "--model" in (known := self._option_string_actions) and "--model-id" in known:  # a command with settings
            try:
                # A batch starts with its two paths, where the other commands may start with the model.
                paths = list(takewhile(lambda word: word[:1] != "-", args)) if "--prompt" in known else []
                args = paths + plain_flags(args[len(paths) :], known)
            except ValueError as error:
                self.error(str(error))
        return super().parse_known_args(args, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, left = self.parse_known_args(args, namespace)
        if flags := [name_only(word) for word in left if word.startswith("--")]:
            self.error(f"unrecognized arguments: {', '.join(flags)}")
        if left:
            self.error(
                f"{len(left)} argument(s) belong to no flag. Give the model first or as --model-id, and put a value "
                "that has spaces in quotes."
            )
        return parsed

    def error(self, message: str) -> NoReturn:
        super().error(re.sub(r"(COMMAND: invalid choice): .*(?= \(choose from)", r"\1", message))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qwen2vl", description="A Ray Serve server for the Qwen-VL models.")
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
    batching = command("batch", _batch, "Answer a file of requests, or a question about each page in a folder.")
    batch.add_arguments(batching)
    _add_settings(batching)
    batching.usage = "%(prog)s INPUT OUTPUT [options]"
    add_bench_arguments(command("bench", run_bench, "Measure any OpenAI-style server."))
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    group = parser.add_argument_group("settings")
    group.add_argument("--config", type=Path, help="A YAML file of settings. Variables and flags override it.")
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, (), False) else f" Default: {field.default}."
        variable = f" [{variable_name(name)}]" if variable_name(name) else ""
        how: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL"} if field.annotation is bool else {}
        if name in JSON_SETTINGS:
            how = {"metavar": "JSON"}
        if name == "cors_allow_origin":
            how = {"action": _Repeatable}
        if name == "served_model_name":
            how = {"action": _Repeatable, "nargs": "+", "metavar": "NAME"}
        spellings = [*_SHORT_FLAGS.get(name, []), flag_name(name)]
        group.add_argument(*spellings, help=f"{field.description}{default}{variable}", **how)
    add_tgi_flags(parser)
    add_vllm_flags(parser)


class _Repeatable(argparse.Action):
    """TGI takes a list as one flag for each item, and vLLM as several words after one flag."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option_string: str | None = None) -> None:
        items = value if isinstance(value, list) else [value]
        setattr(args, self.dest, ",".join(filter(None, [getattr(args, self.dest), *items])))


def _settings(args: argparse.Namespace) -> Settings:
    file = read_config_file(args.config) if args.config else {}
    settings, notices, hub_cache = read_launch(vars(args), os.environ, file)
    if settings.json_output and args.run in (_serve, _batch):
        write_only_json()
    for notice in notices:
        logger.warning(notice)
    if hub_cache:
        use_hub_cache(hub_cache)
    return settings


def _serve(args: argparse.Namespace) -> None:
    stages, settings = Stages(), _settings(args)
    stop_on_signals()
    with loopback_environment() as environment:
        os.environ.update(environment)
        # Ray reads its variables when it is imported, so this import comes after they are set.
        with quick_imports():
            from deployments.cli.serve import run_server

        run_server(settings, stages)


def _batch(args: argparse.Namespace) -> None:
    batch.run_batch(args, _settings(args))


def _plan(args: argparse.Namespace) -> None:
    print(plan.report(plan.make_plan(_settings(args), args.memory), args.json))


def _verify(args: argparse.Namespace) -> None:
    settings = _settings(args)
    stop_on_signals()
    from deployments.cli.verify.command import verify  # slow to import

    if not verify(settings, long_context=not args.skip_long_context):
        sys.exit("qwen2vl: a check failed.")
