"""From vLLM's flags, or the same keys in a YAML file, to our settings."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from deployments.settings.definition import Settings, flag_name
from deployments.settings.types import Count, absolute, as_object
from deployments.settings.vllm_flags import SHARED_SETTINGS, VLLM_FLAGS
from deployments.settings.vllm_syntax import as_count
from engine.checkpoint.overrides import merged
from engine.errors import SetupError

# These hold for a command that names its model as vLLM's do, since such a command leaves them out.
VLLM_DEFAULTS = {"port": 8000, "num_shard": 1}

_RENAMED = {
    "model": "model_id",
    "host": "hostname",
    "gpu_memory_utilization": "cuda_memory_fraction",
    "device_memory_utilization": "cuda_memory_fraction",
    "enable_prefix_caching": "prefix_caching",
    "cudagraph_capture_sizes": "cuda_graphs",
    "otlp_traces_endpoint": "otlp_endpoint",
    "shutdown_timeout": "graceful_termination_timeout",
}
_COUNTS = {
    "max_model_len": "max_total_tokens",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_batch_prefill_tokens",
}
_VALUE_NAMES = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8_e4m3fn"},
    "task": {"embedding": "embed", "classify": "rerank", "score": "rerank", "token_embed": "token-embed"},
}
_QUANTIZATIONS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), "gptq"),
    **{"fp8": "fp8", "compressed-tensors": "compressed-tensors", "bitsandbytes": "bitsandbytes-nf4", "none": "none"},
}
_DRAFTS = {
    **dict.fromkeys(("mtp", "qwen3_next_mtp", "qwen3_5_mtp"), "mtp"),
    **dict.fromkeys(("ngram", "ngram_gpu", "[ngram]"), "ngram"),
}
_VLLM_BACKEND = re.compile(r"[A-Z0-9_]+|[a-z0-9]+(_[a-z0-9]+)+|flashinfer|xformers")  # none of ours looks like this
_NO_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class VllmTranslation:
    """One source of settings, flags or YAML, with vLLM's spellings replaced by ours."""

    def __init__(self, source: Mapping[Any, Any], is_file: bool = False) -> None:
        """Names all refused flags in one error. No message quotes the value of one, which may be a secret."""
        self._named: Callable[[str], str] = (lambda name: f"The YAML key {name}") if is_file else flag_name
        self.values = _with_underscores(source)
        self._given = {name: self.values.pop(name) for name in list(self.values) if name in VLLM_FLAGS}
        self._given = {name: value for name, value in self._given.items() if value not in (None, "")}
        self._origins: dict[str, str] = {}
        self.notices: list[str] = []
        self.hub_cache = absolute(str(self._given["download_dir"])) if "download_dir" in self._given else None
        self.defaults = VLLM_DEFAULTS if "model" in self._given else {}

        self._note_or_refuse()
        self._respell_values()
        self._rename()
        self._parallelism()
        self._quantization()
        self._media_limits()
        self._video_loading()
        self._speculation()
        self._task()
        self._generation_config()
        self._adapters()

    def _note_or_refuse(self) -> None:
        refusals = []
        for name, value in self._given.items():
            flag = VLLM_FLAGS[name]
            is_off = flag.takes == "nothing" and not self._read(name, bool)
            harmless = [self._given.get("model")] if name == "tokenizer" else flag.harmless
            if flag.outcome == "notice":
                self.notices.append(f"{self._named(name)} has no effect here. {flag.reason}")
            elif flag.outcome == "refused" and not is_off and str(value) not in harmless:
                refusals.append(f"{self._named(name)} cannot be used. {flag.reason}")
        if refusals:
            raise SetupError("\n".join(refusals))

    def _respell_values(self) -> None:
        """Some flags have the same name in both servers, and other names for their values."""
        values = self.values
        for name, names in _VALUE_NAMES.items():
            if isinstance(value := values.get(name), str):
                values[name] = names.get(value, value)
        if _VLLM_BACKEND.fullmatch(str(backend := values.get("attention_backend") or "")):
            del values["attention_backend"]
            self.notices.append(
                f"{self._named('attention_backend')} has no effect here, since {backend} is one of vLLM's back ends. "
                "The server chooses its own."
            )
        if isinstance(scaling := values.get("rope_scaling"), dict) or str(scaling).lstrip().startswith("{"):
            self._add_to("hf_overrides", {"rope_scaling": self._object("rope_scaling", values.pop("rope_scaling"))})

    def _rename(self) -> None:
        given = self._given
        for name, setting in _RENAMED.items():
            if name in given:
                self._set(name, setting, given[name])
        for name, setting in _COUNTS.items():
            if name in given:
                self._set(name, setting, "auto" if str(given[name]) == "-1" else as_count(given[name]))
        if self._read("enforce_eager", bool):
            self._set("enforce_eager", "cuda_graphs", "0")
        if origins := given.get("allowed_origins"):
            with suppress(ValueError, TypeError):
                origins = json.loads(origins)
            self._set("allowed_origins", "cors_allow_origin", origins)

    def _parallelism(self) -> None:
        tensor, data = self._read("tensor_parallel_size", Count), self._read("data_parallel_size", Count)
        if data and self._read("enable_expert_parallel", bool):  # vLLM then splits the experts over all the GPUs
            self._set("data_parallel_size", "num_shard", (tensor or 1) * data)
            return
        if tensor:
            self._set("tensor_parallel_size", "num_shard", tensor)
        if data:
            self._set("data_parallel_size", "min_replicas", data)

    def _quantization(self) -> None:
        if (method := str(self._given.get("quantization", "")).lower()) == "moe_wna16":
            self.notices.append(f"{self._named('quantization')} has no effect here. The checkpoint names its format.")
        elif method:
            self._set("quantization", "quantize", self._choice("quantization", method, _QUANTIZATIONS))

    def _media_limits(self) -> None:
        name = "limit_mm_per_prompt"
        if re.fullmatch(r"\w+=\d+(, *\w+=\d+)*", text := str(self._given.get(name))):
            self._given[name] = dict(re.findall(r"(\w+)=(\d+)", text))
        for kind, limit in self._object(name).items():
            if isinstance(limit, dict):  # the other keys size vLLM's dummy inputs
                if limit.keys() - {"count"}:
                    self.notices.append(f"{self._named(name)}: only the count of {kind} has an effect here.")
                limit = limit.get("count")
            if limit is not None and kind != "audio":  # no audio is ever taken
                self._set(name, self._choice(name, kind, {"image": "max_images", "video": "max_videos"}), limit)

    def _video_loading(self) -> None:
        name, settings = "media_io_kwargs", {"video.fps": "video_fps", "video.num_frames": "max_video_frames"}
        for kind, options in self._object(name).items():
            for key, value in self._object(name, options).items():
                setting = self._choice(name, f"{kind}.{key}", settings)
                if value != -1:  # that leaves the choice of frames to the processor's settings, as here
                    self._set(name, setting, value)

    def _speculation(self) -> None:
        name = "speculative_config" if "speculative_config" in self._given else "spec_method"
        config = self._object("speculative_config")
        for flag, key in (("spec_method", "method"), ("spec_tokens", "num_speculative_tokens")):
            if flag in self._given and str(config.setdefault(key, self._given[flag])) != str(self._given[flag]):
                raise SetupError(f"{self._named(flag)} contradicts {self._named(name)}. Give only one of them.")
        if not config:
            return
        model = config.pop("model", None)
        method = self._choice(name, config.pop("method", None) or model, _DRAFTS)
        if model and model != self._given.get("model") and model not in tuple(_DRAFTS):
            raise SetupError(f"{self._named(name)} cannot name a draft model. {VLLM_FLAGS['spec_model'].reason}")
        self._set(name, "speculative_method", method)
        self._set(name, "speculate", config.pop("num_speculative_tokens", 1))
        if config:
            self.notices.append(f"{self._named(name)}: these keys have no effect here: {', '.join(config)}.")

    def _task(self) -> None:
        given, pooler = self._given, self._object("pooler_config")
        tasks = {"embed": "embed", "classify": "rerank", "score": "rerank", "token_embed": "token-embed"}
        if given.get("convert", "auto") not in ("auto", "none"):
            self._set("convert", "task", self._choice("convert", given["convert"], tasks))
        if task := pooler.pop("task", None):
            self._set("pooler_config", "task", self._choice("pooler_config", task, tasks))
        for key, value in pooler.items():
            usual = (
                ("LAST", "ALL") if key.endswith("pooling_type") else (True,) * (key in ("normalize", "use_activation"))
            )
            if value not in usual:
                raise SetupError(f"{self._named('pooler_config')} cannot set {key}. Each task pools as its models do.")
        runner = self._choice("runner", given.get("runner", "auto"), {r: r for r in ("auto", "generate", "pooling")})
        if runner == "generate" or (runner == "pooling" and self.values.get("task") not in tuple(tasks.values())):
            self._set("runner", "task", runner)

    def _generation_config(self) -> None:
        choices = {"auto": None, "vllm": _NO_SAMPLING_DEFAULTS}
        if defaults := self._choice("generation_config", self._given.get("generation_config", "auto"), choices):
            self._add_to("override_generation_config", defaults)

    def _adapters(self) -> None:
        name, entries = "lora_modules", []
        for entry in modules if isinstance(modules := self._given.get(name, []), list) else [modules]:
            if isinstance(entry, dict) or str(entry).lstrip().startswith("{"):
                module = self._object(name, entry)
                entry = f"{module.get('name', '')}={module.get('path', '')}"
            entries.append(entry)
        if entries:
            self._set(name, "lora_adapters", entries)

    def _set(self, name: str, setting: str, value: Any) -> None:
        """Gives `setting` the value that vLLM's flag `name` asks for."""
        try:
            wanted = _validated(setting, value)
        except ValidationError as error:
            why = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise SetupError(f"{self._named(name)} is not valid. It sets {flag_name(setting)}: {why}.") from None
        if (other := self.values.get(setting)) not in (None, ""):
            with suppress(ValidationError):
                if _validated(setting, other) == wanted:
                    return
            origin = self._named(self._origins.get(setting, setting)).replace("The ", "the ")
            raise SetupError(f"{self._named(name)} contradicts {origin}. Give only one of them.")
        self.values[setting], self._origins[setting] = value, name

    def _add_to(self, setting: str, weaker: dict[str, Any]) -> None:
        self.values[setting] = merged(weaker, self._object(setting, self.values.get(setting) or {}))

    def _read(self, name: str, kind: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_python(self._given[name]) if name in self._given else None
        except ValidationError as error:
            raise SetupError(f"{self._named(name)} is not valid: {error.errors()[0]['msg']}.") from None

    def _object(self, name: str, value: Any = None) -> dict[str, Any]:
        try:
            return as_object(self._given.get(name, {}) if value is None else value)
        except ValueError as error:
            raise SetupError(f"{self._named(name)} is not valid: it {error}.") from None

    def _choice(self, name: str, value: Any, choices: Mapping[str, Any]) -> Any:
        if not isinstance(value, str) or value not in choices:
            shown = repr(value) if isinstance(value, str) else "that"
            raise SetupError(f"{self._named(name)} cannot have {shown} here. These work: {', '.join(choices)}.")
        return choices[value]


def _validated(setting: str, value: Any) -> Any:
    return getattr(Settings.model_validate({setting: value}), setting)


def _with_underscores(source: Mapping[Any, Any]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key, value in source.items():
        name = str(key).replace("-", "_")
        name = name if name in VLLM_FLAGS or name in SHARED_SETTINGS else key
        if name in values:
            raise SetupError(f"The YAML key {name} is given twice, with hyphens and with underscores.")
        values[name] = value
    return values
