"""`qwen2vl serve`: check the setup, start Ray and the application, and stop them again."""

import errno
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.app import bind, engine_config, reserved_cpus, serve_logging, visible_gpus
from deployments.cli.local_ray import local_ray, ray_failure
from deployments.ingress.adapters.registry import local_store
from deployments.replica.head_start import start_compiling, start_download
from deployments.settings import Settings
from deployments.settings.sources import SERVE_VARIABLES
from deployments.telemetry import status
from deployments.telemetry.stages import Stages
from engine.checkpoint.adapters import read_adapters
from engine.checkpoint.weights import Weights
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.planning.advice import require_fit
from engine.planning.host import surely_fits_on_the_cpu
from engine.prompt.template import ChatTemplate
from engine.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_APPLICATION = "qwen2vl"
_FAILING_SECONDS = 8  # the time that waiting requests get to learn that the model has failed


def run_server(settings: Settings, stages: Stages | None = None) -> None:
    """Runs until interrupted. All that can be checked without Ray is checked first."""
    with local_store(settings) as settings:
        _run(settings, stages or Stages())


def _run(settings: Settings, stages: Stages) -> None:
    stages.ended("imports")
    settings = settings.model_copy(update={"hostname": listening_address(settings.hostname, settings.port)})
    gpus = visible_gpus()
    config = engine_config(settings, gpus)
    _check_encoder_gpus(settings, config, gpus)
    download = _check_and_begin(config, gpus, settings.replicas[1])
    stages.ended("checks")

    variables = _serve_variables() | {"RAY_preload_python_modules": "deployments.cli.worker_preload"}
    with local_ray(variables=variables) as ray_is_alive, _plain_failures():
        _check_reservations(settings, config)
        stages.ended("Ray")
        _start_serve(settings)
        stages.ended("Serve")
        Weights(download.result(), config.read_spec())
        stages.ended("rest of the download")
        try:
            serve.run(bind(settings, config, start_attempts=1), name=_APPLICATION)
        except RuntimeError as error:
            raise SetupError(_cause(str(error))) from None
        stages.ended("replicas")
        logger.info("Started in %s.", stages)
        host = f"[{settings.hostname}]" if ":" in settings.hostname else settings.hostname
        logger.info("Serving %s at http://%s:%d/v1", settings.model_id, host, settings.port)
        status.report(status.Serving())
        try:
            started = True if settings.min_replicas else None
            while ray_is_alive():
                if not started and (started := _first_start()) is False:
                    cause = _cause("The model failed to start.")
                    _drain(_FAILING_SECONDS)
                    raise SetupError(cause)
                time.sleep(1)
        except KeyboardInterrupt:
            seconds = settings.graceful_termination_timeout
            logger.info("Stopping. Open requests have %g seconds to finish; interrupt again to cut them.", seconds)
            _drain(seconds)
            raise
        raise SetupError("Ray's own processes ended, so the server cannot go on.")


@contextmanager
def _plain_failures() -> Iterator[None]:
    """Serve gives its controller and its proxy a fixed time to start, which a busy machine can exceed."""
    try:
        yield
    except (TimeoutError, ConnectionError, RayError, RayServeException) as error:
        raise ray_failure("Ray Serve did not answer", error) from None


def start_serve(settings: Settings) -> None:
    """For a Ray that was started without Serve's variables. A runtime environment slows the start of each actor."""
    _start_serve(settings, controller_options={"runtime_env": {"env_vars": _serve_variables()}})


def _start_serve(settings: Settings, **options: Any) -> None:
    address = {"host": settings.hostname, "port": settings.port}
    serve.start(http_options=address, logging_config=serve_logging(settings), **options)


def _serve_variables() -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in SERVE_VARIABLES.items()}


def _drain(seconds: float) -> None:
    """Drains the ingress before anything stops.

    Serve would stop the model at the same time, while a request may still be fetching or need to resume.
    """
    with suppress(RayError, RayServeException, TimeoutError):
        ingresses = serve.get_deployment_handle("Ingress", _APPLICATION)
        if all(ingresses.broadcast("drain", seconds).results(timeout_s=seconds + 10)):
            serve.delete(_APPLICATION)  # this lets the replicas send their last traces


def _first_start() -> bool | None:
    """Returns whether the model's first replica started, or None until that is known."""
    model = serve.status().applications[_APPLICATION].deployments["Scheduler"]
    if "RUNNING" in model.replica_states:
        return True
    return False if model.status_trigger == "REPLICA_STARTUP_FAILED" else None


def check_setup(config: EngineConfig, gpus: int, replicas: int) -> None:
    """Checks the hardware and the checkpoint, and downloads the weights."""
    Weights(_check_and_begin(config, gpus, replicas).result(), config.read_spec())


def _check_and_begin(config: EngineConfig, gpus: int, replicas: int) -> Future[list[Path]]:
    """Checks all that needs no download, and leaves the download and the compiling to run."""
    check_hardware(config, gpus, replicas)
    spec = config.read_spec()
    if config.chat_template or config.default_chat_template_kwargs:
        ChatTemplate(Tokenizer.from_config(config))
    read_adapters(config.lora_adapters, spec)
    if os.path.isdir(config.model_id):
        Weights(config.checkpoint.weight_files(), spec)
    start_compiling(config)
    return start_download(config)


def check_hardware(config: EngineConfig, gpus: int, replicas: int = 1) -> None:
    """Refuse what cannot fit on this machine, from the config alone."""
    spec, sharers = config.read_spec(), config.num_shard * replicas
    # The exact check takes seconds, and waits for the compiler. Only it can tell whether int8 is possible.
    if config.device == "cpu" and config.quantize != "int8" and surely_fits_on_the_cpu(config, spec, sharers):
        return
    import torch

    from engine.runtime.memory import find_hardware

    if config.device == "cpu":
        hardware = find_hardware(config, torch.device("cpu"), sharers)
    else:
        _check_gpus(config, gpus, replicas)
        # Ray picks the cards. Each shard checks its own again, so the largest is the one to judge by here.
        cards = (find_hardware(config, torch.device("cuda", index), 1, in_use=False) for index in range(gpus))
        hardware = max(cards, key=lambda card: card.memory)
    require_fit(config, spec, hardware)


def listening_address(host: str, port: int) -> str:
    """Checks that the proxy will be able to listen, and gives the address that it should use."""
    try:
        # Like the proxy's socket, this one takes the IPv4 port too when it binds to ::. `create_server` does not.
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
    except OSError as error:
        if host == "::" and error.errno == errno.EAFNOSUPPORT:
            logger.warning("This machine has no IPv6, so the server listens on 0.0.0.0.")
            return listening_address("0.0.0.0", port)
        raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None
    return host


def _check_gpus(config: EngineConfig, gpus: int, replicas: int) -> None:
    if config.num_shard * replicas > gpus:
        each = f", in each of {replicas} replicas," if replicas > 1 else ""
        raise SetupError(f"{config.num_shard} shard(s){each} need as many GPUs, but {gpus} can be used.")


def _check_encoder_gpus(settings: Settings, config: EngineConfig, gpus: int) -> None:
    shards, encoders = config.num_shard * settings.replicas[1], settings.encoder_replicas[1]
    if config.device == "cuda" and encoders and shards + encoders > gpus:
        raise SetupError(
            f"{shards} shard(s) and {encoders} encoder(s) need a GPU each, but {gpus} can be used. "
            "Without --disaggregated-encoder, the shards encode images themselves."
        )


def _check_reservations(settings: Settings, config: EngineConfig) -> None:
    """Ray would wait for ever for bundles that cannot fit."""
    resources, cpus = ray.cluster_resources(), reserved_cpus(settings, config)
    if config.device == "cuda":
        _check_encoder_gpus(settings, config, int(resources.get("GPU", 0)))
        _check_gpus(config, int(resources.get("GPU", 0)), settings.replicas[1])
    if cpus > resources.get("CPU", 0):
        raise SetupError(
            f"The server would reserve {cpus:g} CPUs of {resources.get('CPU', 0):g}. Lower --cpus-per-shard."
        )


def _cause(error: str) -> str:
    """Finds our own error in a replica's failure, since its message is all that the user needs.

    Serve keeps that failure only as the text of a traceback, so there is no exception to catch.
    """
    application = serve.status().applications.get(_APPLICATION)
    deployments = application.deployments.values() if application else []
    failure = "\n".join([error, *(deployment.message for deployment in deployments if deployment.message)])
    ours = re.findall(r"^engine\.errors\.(?:SetupError|DoesNotFit): (.*)$", failure, re.MULTILINE)
    return ours[-1] if ours else failure
