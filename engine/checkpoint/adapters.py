"""LoRA adapters in PEFT's format. An adapter is applied in full or refused; no part of it is ignored."""

import math
import re
from typing import Any, NamedTuple

import regex

from engine.checkpoint.files import Checkpoint, parse_adapters, read_json
from engine.checkpoint.layout import LayerLayout, adaptable_layers, first_few, is_left_out, published_name
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.tensors import Stored, list_tensors
from engine.errors import SetupError

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")
# These options change what an adapter computes, and some of them leave no trace in its tensors.
_REFUSED_IF_SET = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "arrow_config", "alora_invocation_tokens"),
    *("layer_replication", "trainable_token_indices", "target_parameters"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MATCH_SECONDS = 1


class Update(NamedTuple):
    """A layer's weight gains scale * b @ a."""

    a: Stored
    b: Stored
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


Adapter = dict[str, Update]  # by layer


def read_adapters(given: tuple[str, ...], spec: ModelSpec) -> list[Adapter]:
    """Reads only their configs and headers."""
    return [_read(name, place, spec) for name, place in parse_adapters(given).items()]


def refusal(name: str, problem: str) -> SetupError:
    return SetupError(f"The adapter {name} cannot be used: {problem}.")


def _read(name: str, place: Checkpoint, spec: ModelSpec) -> Adapter:
    config = read_json(place.metadata_folder() / "adapter_config.json")
    if problem := _problem_of(config):
        raise refusal(name, problem)  # before its weights are downloaded
    if not (path := place.first_file(_FILES)):
        raise refusal(name, f"{place.model_id} has no {_FILES[0]}")
    return parse_adapter(name, config, list_tensors(path), spec)


def parse_adapter(name: str, config: dict[str, Any], tensors: dict[str, Stored], spec: ModelSpec) -> Adapter:
    if problem := _problem_of(config):
        raise refusal(name, problem)
    matrices = adaptable_layers(spec)
    halves: dict[str, dict[str, Stored]] = {}
    others = []
    for tensor, stored in tensors.items():
        if (match := _TENSOR.fullmatch(tensor)) and published_name(match[1]) in matrices:
            halves.setdefault(match[1], {})[match[2]] = stored
        elif not (match and is_left_out(match[1], spec)):
            others.append(tensor)
    if others or not halves:
        held = first_few(others) or "nothing"
        raise refusal(name, f"it holds {held}, which cannot be applied; merge it into the weights")

    adapter = {}
    for module, pair in halves.items():
        try:
            rank = _for_module(config, "rank_pattern", module, config.get("r", 8))
            alpha = _for_module(config, "alpha_pattern", module, config.get("lora_alpha", 8))
        except (regex.error, TimeoutError, RecursionError) as error:
            raise refusal(name, f"a key of its rank_pattern or alpha_pattern cannot be matched: {error}") from None
        if not _fits(pair, rank, layer := matrices[published_name(module)]):
            shape = list(layer.shape)
            raise refusal(name, f"its {module} is not a pair of rank {rank} for {shape}; is it for another model?")
        adapter[layer.name] = Update(
            pair["A"], pair["B"], alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        )
    return adapter


def _problem_of(config: dict[str, Any]) -> str | None:
    if (kind := config.get("peft_type")) != "LORA":
        return f"its peft_type is {kind}, not LORA"
    if option := next((option for option in _REFUSED_IF_SET if config.get(option)), None):
        return f"it sets {option}, which is not supported; merge it into the weights"
    if str(start := config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
        return f"it was trained on weights that {start} had changed; have PEFT convert it to a plain LoRA"
    for default, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        if not isinstance(by_module := config.get(patterns) or {}, dict):
            return f"its {patterns} is not an object"
        for value in (config.get(default, 8), *by_module.values()):
            if type(value) not in (int, float) or not abs(value) < 2**31 or (default == "r" and value < 1):
                return f"its {default} or {patterns} has {value!r:.40}, which is not a valid number there"
    return None


def _for_module(config: dict[str, Any], patterns: str, module: str, default: Any) -> Any:
    for key, value in (config.get(patterns) or {}).items():
        if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=_MATCH_SECONDS, concurrent=True):
            return value
    return default


def _fits(pair: dict[str, Stored], rank: int, layer: LayerLayout) -> bool:
    ones = (1,) * (len(layer.shape) - 2)  # a convolution has extra dimensions
    wanted = {"A": (rank, *layer.shape[1:]), "B": (layer.shape[0], rank, *ones)}
    return {half: stored.shape for half, stored in pair.items()} == wanted
