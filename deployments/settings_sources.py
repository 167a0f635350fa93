"""Reading the settings from flags, environment variables and YAML, in that order of precedence."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from deployments.settings import Settings, flag_name
from engine.errors import SetupError

# For Serve's controller, from which the proxy and the replicas inherit them. docs/transport.md has the reasons.
SERVE_VARIABLES = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}
_SET_ANYWAY = SERVE_VARIABLES | {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}  # by `qwen2vl serve`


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
    match content.get("controller_options"):
        case {"runtime_env": {"env_vars": dict(variables), **runtime}, **others} if not (runtime or others):
            if all(_SET_ANYWAY.get(name) == value for name, value in variables.items()):
                del content["controller_options"]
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
    if args.get("api_key"):
        raise SetupError("Ray logs a Serve config's args in clear. Give the key in the variable API_KEY.")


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
