"""The one settings model behind flags, environment variables and YAML, in that order of precedence."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from engine.config import AttentionBackend, Device, DType, EngineConfig
from engine.errors import SetupError


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML's `on` and `yes` would pass as 1
        raise ValueError("should be a number")
    return value


Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=1)]
BatchSize = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, str_strip_whitespace=True, allow_inf_nan=False
    )

    model_id: str = Field("Qwen/Qwen2-VL-2B-Instruct", min_length=1)
    """A Hugging Face Hub id, or a checkpoint's folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    hostname: str = "127.0.0.1"
    """The address to listen on; 0.0.0.0 for every interface."""
    port: Annotated[Count, Field(le=65535)] = 3000
    """The port to listen on."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto, cuda or cpu. auto uses GPUs if there are any."""
    dtype: DType = "auto"
    """auto, bfloat16, float16 or float32. auto is bfloat16 where the hardware has it."""
    num_shard: Count | None = None
    """How many shards the model is split over. Default: all visible GPUs, or one CPU shard."""
    cpus_per_shard: float | None = Field(None, gt=0)
    """CPUs that each shard reserves from Ray, and its thread count. Default: a share of the host's cores."""
    attention_backend: AttentionBackend = "auto"
    """auto, flash-attn, torch-flash, triton or torch. A named one must pass its start-up check."""
    cuda_graphs: Annotated[tuple[BatchSize, ...], BeforeValidator(_as_list)] | None = None
    """Decode batch sizes to capture, such as 1,2,4; 0 for none. Default: up to the largest batch, on GPUs."""
    cuda_memory_fraction: float = Field(1.0, gt=0, le=1)
    """The share of each GPU's memory that may be used."""
    max_input_tokens: Count | None = None
    """The longest prompt, images included. Default: the total minus one."""
    max_total_tokens: Annotated[Count, Field(ge=2)] | None = None
    """The longest prompt and answer together. Default: the model's trained length, memory permitting."""
    max_batch_prefill_tokens: Count = 4096
    """Prompt tokens computed per step. Longer prompts and larger images take several steps."""
    max_batch_total_tokens: Count | None = None
    """The size of the KV cache, in tokens. Default: from memory."""
    max_batch_size: Count | None = None
    """Requests that run at once. Default: the limit on concurrent requests, up to 256."""
    max_concurrent_requests: Count = 128
    """Requests in progress, running or waiting. One more gets a 429."""
    min_pixels: Count | None = None
    """Smaller images are enlarged to this area. Default: the checkpoint's."""
    max_pixels: Count | None = None
    """Larger images are reduced to this area; 784 pixels make a token. Default: the checkpoint's."""
    allowed_media_hosts: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """Hosts, each a name or an address with an optional port, that may serve images from private addresses."""
    trust_remote_code: bool = False
    """Accepted for TGI's sake. No code from a checkpoint is ever run."""

    @field_validator("model_id")
    @classmethod
    def _absolute_if_a_folder(cls, model_id: str) -> str:
        """Ray's processes may have another working directory and another HOME."""
        path = os.path.expanduser(model_id)
        return os.path.abspath(path) if os.path.exists(path) else path


def to_engine_config(settings: Settings, device: Device, num_shard: int) -> EngineConfig:
    given = settings.model_dump(include={field.name for field in fields(EngineConfig)})
    batch_size = settings.max_batch_size or min(settings.max_concurrent_requests, 256)
    given.update(device=device, num_shard=num_shard, max_batch_size=batch_size)
    return EngineConfig(**given)


def as_flags(settings: Settings) -> list[str]:
    """A command line that gives these settings."""
    values = settings.model_dump(exclude_none=True)
    texts = {name: ",".join(map(str, v)) if isinstance(v, tuple) else str(v) for name, v in values.items()}
    return [f"{flag_name(name)}={text}" for name, text in texts.items()]


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str | None:
    return None if name == "hostname" else name.upper()  # containers set HOSTNAME to their own name


def load_settings(flags: Mapping[str, Any], environ: Mapping[str, str], file: Mapping[str, Any]) -> Settings:
    """A null or an empty string leaves a setting to the next source."""
    _refuse_unknown(file, Settings.model_fields)
    values, origins = {}, {}
    for name in Settings.model_fields:
        variable = variable_name(name)
        sources = {
            flag_name(name): flags.get(name),
            f"The environment variable {variable}": environ.get(variable) if variable else None,
            f"The YAML key {name}": file.get(name),
        }
        if given := [(origin, value) for origin, value in sources.items() if value is not None and value != ""]:
            origins[name], values[name] = given[0]
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problems = {str(e["loc"][0]): e["msg"].removeprefix("Value error, ") for e in error.errors()}
        raise SetupError(
            " ".join(f"{origins[name]} is {values[name]!r}: {problem}." for name, problem in problems.items())
        ) from None


def read_config_file(path: Path) -> dict[str, Any]:
    """The settings in a YAML file: either a plain mapping of them, or a Serve config such as those in configs/."""
    try:
        content = yaml.safe_load(path.read_bytes())  # from bytes, so that a byte-order mark is understood
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"{path} cannot be read: {error}") from None
    if not (content := _mapping(content, str(path))):
        raise SetupError(f"{path} holds no settings.")
    if "applications" not in content:
        return content
    if not isinstance(content["applications"], list) or len(content["applications"]) != 1:
        raise SetupError(f"{path} must list exactly one application.")
    application = _mapping(content["applications"][0], "The application")
    http = _mapping(content.get("http_options"), "http_options")
    hint = " Ray Serve's other options take effect only through `serve run`."
    _refuse_unknown(content, ["applications", "http_options"], hint)
    _refuse_unknown(application, ["name", "import_path", "args"], hint)
    _refuse_unknown(http, ["host", "port"], hint)
    args = _mapping(application.get("args"), "args")
    check_serve_args(args)
    return args | {"hostname": http.get("host"), "port": http.get("port", 8000)}  # Serve's default port


def check_serve_args(args: Mapping[str, Any]) -> None:
    for name, option in (("hostname", "host"), ("port", "port")):
        if name in args:
            raise SetupError(f"In a Serve config, {name} is set by http_options.{option}, not under args.")


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise SetupError(f"{what} must hold `key: value` pairs.")
    return value or {}


def _refuse_unknown(given: Iterable[Any], known: Iterable[str], hint: str = "") -> None:
    known = list(known)
    for key in given:
        if key not in known:
            nearest = get_close_matches(str(key).lower(), known, n=1, cutoff=0)[0]
            raise SetupError(f"Unknown YAML key {key!r}. Did you mean {nearest!r}?{hint}")
