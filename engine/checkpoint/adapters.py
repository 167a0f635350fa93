"""LoRA adapters in PEFT's format. An adapter is applied in full or refused; no part of it is ignored."""

import math
import re
from typing import Any, NamedTuple

from engine.checkpoint.files import Checkpoint, parse_adapters, read_json
from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD, LayerLayout, first_few, is_left_out, layers, published_name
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


def _read(name: str, place: Checkpoint, spec: ModelSpec) -> Adapter:
    def refusal(problem: str) -> SetupError:
        return SetupError(f"The adapter {name} cannot be used: {problem}.")

    config = read_json(place.metadata_folder() / "adapter_config.json")
    if problem := _problem_of(config):
        raise refusal(problem)
    if not (path := place.first_file(_FILES)):
        raise refusal(f"{place.model_id} has no {_FILES[0]}")
    matrices = {
        layer.name: layer
        for layer in layers(spec)
        if layer.kind != "table" and layer.name not in (EMBEDDING, OUTPUT_HEAD)
    }
    halves: dict[str, dict[str, Stored]] = {}
    others = []
    for tensor, stored in list_tensors(path).items():
        if (match := _TENSOR.fullmatch(tensor)) and published_name(match[1]) in matrices:
            halves.setdefault(match[1], {})[match[2]] = stored
        elif not (match and is_left_out(match[1], spec)):
            others.append(tensor)
    if others or not halves:
        raise refusal(f"it holds {first_few(others) or 'nothing'}, which cannot be applied; merge it into the weights")

    adapter = {}
    for module, pair in halves.items():
        rank, layer = _for_module(config, "rank_pattern", module, config.get("r", 8)), matrices[published_name(module)]
        if not _fits(pair, rank, layer):
            raise refusal(
                f"its {module} is not a pair of rank {rank} for {list(layer.shape)}; is it for another model?"
            )
        alpha = _for_module(config, "alpha_pattern", module, config.get("lora_alpha", 8))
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
    return None


def _for_module(config: dict[str, Any], patterns: str, module: str, default: Any) -> Any:
    matches = (value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matches, default)


def _fits(pair: dict[str, Stored], rank: int, layer: LayerLayout) -> bool:
    ones = (1,) * (len(layer.shape) - 2)  # a convolution has extra dimensions
    wanted = {"A": (rank, *layer.shape[1:]), "B": (layer.shape[0], rank, *ones)}
    return {half: stored.shape for half, stored in pair.items()} == wanted
