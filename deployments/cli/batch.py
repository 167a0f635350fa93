"""`qwen2vl batch`: its arguments, and the Ray that it runs on."""

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deployments.cli.local_ray import local_ray, loopback_environment, stop_on_signals
from deployments.settings import Settings
from deployments.settings.types import as_object
from engine.errors import SetupError

if TYPE_CHECKING:
    from deployments.batch.job import Job

logger = logging.getLogger(__name__)

# Nobody watches a page's answer, so its loops are ended and repaired unless --body says otherwise.
_PAGE_BODY = {"repetition_detection": "auto", "repetition_retries": 2}
_CREDENTIAL_FOLDERS = (".aws", ".azure", ".config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="A JSONL file in OpenAI's batch format, or a folder of pictures and PDFs.")
    add("output", metavar="OUTPUT", help="The folder for the answers. Give the same one again to finish a job.")
    add("--prompt", help="The question for each page of a folder. The page goes at <image>, or else before the text.")
    add("--dpi", type=_dpi, help="The resolution at which a folder's PDFs are rendered. Default: 150.")
    add("--body", type=_object, metavar="JSON", help='Fields for every request, such as {"max_tokens": 4096}.')
    add(
        "--ray-address",
        default=os.environ.get("RAY_ADDRESS"),
        help="A Ray cluster to run on, such as auto. Default: a private one on this machine. [RAY_ADDRESS]",
    )


def _dpi(text: str) -> float:
    try:
        if 1 <= (number := float(text)) <= 2400:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("should be a number from 1 to 2400")


def _object(text: str) -> dict[str, Any]:
    try:
        return as_object(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run_batch(args: argparse.Namespace, settings: Settings) -> None:
    if not (find_spec("pyarrow") and find_spec("pandas")):
        raise SetupError("qwen2vl batch needs Ray Data. Install this package with its extra, as in `.[batch]`.")
    stop_on_signals()
    # After Ctrl-C, Ray Data's threads still call Ray, which would then join any other cluster on this machine.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    paths = [os.path.expanduser(path) for path in (args.input, args.output)]
    with nullcontext() if args.ray_address else _private_environment():
        # Ray reads its variables when it is imported, so these imports come after they are set.
        from deployments.batch.answers import Task
        from deployments.batch.job import Job
        from deployments.batch.output import OutputFolder
        from deployments.batch.storage import Location, plain_storage_errors
        from engine.media.documents.pdf import DEFAULT_DPI

        body, dpi = args.body or {}, None if args.dpi == DEFAULT_DPI else args.dpi
        if args.prompt is not None:
            body = (_PAGE_BODY if body.get("repetition_detection", "auto") else {}) | body
        with plain_storage_errors(), OutputFolder(Location.of(paths[1])) as output:
            job = Job(settings, Task(Location.of(paths[0]), body, args.prompt, dpi), output)
            if job.rows_left:
                try:
                    if args.ray_address:
                        _run_on(args.ray_address, job)
                    else:
                        _run_here(job)
                except KeyboardInterrupt:
                    logger.info("The job was stopped. Run the same command again to finish it.")
                    raise
    job.progress.finish()
    if job.progress.failures.total() == job.progress.total:
        raise SetupError("Every row failed. Each row's error says why.")


@contextmanager
def _private_environment() -> Iterator[None]:
    """Ray gets a HOME of its own, in which the clients of object stores must still find their credentials."""
    with loopback_environment() as environment:
        for name in _CREDENTIAL_FOLDERS:
            Path(environment["HOME"], name).symlink_to(Path.home() / name)
        os.environ.update(environment)
        yield


def _run_here(job: "Job") -> None:
    from deployments.app import visible_gpus
    from deployments.batch.cluster import for_hardware, run_on_cluster
    from deployments.cli.serve import check_setup

    gpus = 0 if job.settings.device == "cpu" else visible_gpus()
    settings, config = for_hardware(job.settings, gpus)
    check_setup(config, gpus, settings.replicas[1])
    with local_ray():
        run_on_cluster(job, settings, config)


def _run_on(address: str, job: "Job") -> None:
    import ray

    from deployments.batch.cluster import cluster_gpus, for_hardware, run_on_cluster

    try:
        ray.init(address)
    except ConnectionError as error:
        raise SetupError(f"The Ray cluster at {address} cannot be reached: {error}") from None
    stop_on_signals()  # Ray has put in its own handler
    run_on_cluster(job, *for_hardware(job.settings, cluster_gpus()))
