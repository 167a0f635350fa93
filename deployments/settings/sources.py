"""Reading the settings from flags, environment variables and YAML, in that order of precedence."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from deployments.settings.definition import JSON_SETTINGS, TEXT_SETTINGS, Settings, flag_name
from deployments.settings.redaction import name_only, without_secrets
from deployments.settings.tgi_flags import translate
from deployments.settings.vllm_translation import VllmTranslation
from deployments.settings.yaml_file import read_yaml
from engine.errors import SetupError

# These go to Serve's controller, and the proxy and the replicas inherit them. docs/configuration.md has the reasons.
SERVE_VARIABLES = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "deployments.proxy.set_up",
}
_SET_ANYWAY = SERVE_VARIABLES | {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}  # by `qwen2vl serve`
# Other programs use such names for variables of their own. Containers set HOSTNAME, for one.
_WITHOUT_VARIABLES = JSON_SETTINGS | {"hostname", "task", "language_model_only", "chat_template"}
_FOR_RUNTIME_ADAPTERS = ("allowed_lora_path", "lora_store", "max_loras", "max_lora_rank")
_TEXT_KEYS = TEXT_SETTINGS | {name.replace("_", "-") for name in TEXT_SETTINGS} | {"model", "host"}


class Launch(NamedTuple):
    settings: Settings
    notices: list[str]  # for the log
    hub_cache: str | None


def variable_name(name: str) -> str | None:
    return None if name in _WITHOUT_VARIABLES else name.upper()


def read_launch(flags: Mapping[str, Any], environ: Mapping[str, str], file: Mapping[str, Any]) -> Launch:
    """As `load_settings`, for sources that may also have TGI's and vLLM's spellings."""
    tgi = translate(flags, environ)
    line, keys = VllmTranslation(tgi.flags), VllmTranslation(file, is_file=True)
    if tgi.hub_cache and line.hub_cache not in (None, tgi.hub_cache):
        raise SetupError("--download-dir contradicts --huggingface-hub-cache. Give only one of them.")
    defaults: dict[str, Any] = dict(line.defaults or keys.defaults)
    if environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        defaults["allow_runtime_lora_updating"] = True
    settings = load_settings(line.values, tgi.environ, keys.values, defaults)
    notices = [*tgi.notices, *line.notices, *keys.notices]
    for name in () if settings.allow_runtime_lora_updating else _FOR_RUNTIME_ADAPTERS:
        if getattr(settings, name) != Settings.model_fields[name].default:
            notices.append(f"{flag_name(name)} has no effect without --allow-runtime-lora-updating.")
    if environ.get("VLLM_API_KEY") and not settings.api_key:
        notices.append("The environment variable VLLM_API_KEY has no effect here, so clients need no key. Set API_KEY.")
    return Launch(settings, notices, tgi.hub_cache or line.hub_cache or keys.hub_cache)


def load_settings(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    file: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """A null or an empty string leaves a setting to the next source. `defaults` replace those of `Settings`."""
    _refuse_unknown(file, Settings.model_fields)
    values, origins = dict(defaults or {}), {}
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
        sentences = (f"{origins[name]} is {_shown(name, values[name])}: {why}." for name, why in problems.items())
        raise SetupError(" ".join(sentences)) from None


def _shown(name: str, value: Any) -> str:
    """Quotes a value for an error.

    A mapping is never quoted, since it may hold an API key that was indented too far.
    """
    items = value if isinstance(value, list) else [value]
    if name in ("api_key", "otlp_endpoint") or any(isinstance(item, dict | list) for item in items):
        return "not valid"
    return repr(without_secrets(value)) if isinstance(value, str) else without_secrets(repr(value))


def read_config_file(path: Path) -> dict[str, Any]:
    """The settings in a YAML file: either a plain mapping of them, or a Serve config such as those in configs/."""
    content = read_yaml(Path(os.path.expanduser(path)), _TEXT_KEYS)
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
    for name, option in (("hostname", "host"), ("host", "host"), ("port", "port")):
        if name in args:
            raise SetupError(f"In a Serve config, {name} is set by http_options.{option}, not under args.")
    if "download_dir" in args or "download-dir" in args:
        raise SetupError("In a Serve config, the Hub's cache is set by the variable HF_HUB_CACHE, on every node.")
    if any(args.get(key) not in (None, "") for key in ("api_key", "api-key")):
        raise SetupError("Ray logs a Serve config's args in clear. Give the key in the variable API_KEY.")


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise SetupError(f"{what} must hold `key: value` pairs.")
    return value or {}


def _refuse_unknown(given: Iterable[Any], known: Iterable[str], hint: str = "") -> None:
    known = list(known)
    for key in given:
        if key not in known:
            name = name_only(key)
            nearest = get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
            shown = name if name == str(key) else f"{name}..."
            raise SetupError(f"Unknown YAML key {shown!r}. Did you mean {nearest!r}?{hint}")
