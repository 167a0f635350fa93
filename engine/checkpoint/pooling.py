"""Works out whether a checkpoint generates text or gives vectors, and how it makes those vectors."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from engine.checkpoint.files import read_json
from engine.checkpoint.spec import Pooling
from engine.errors import SetupError

# "auto" goes by the config. "pooling" does too, but takes a model that looks like a chat model for an embedding model.
TaskSetting = Literal["auto", "generate", "embed", "rerank", "token-embed", "pooling"]

_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_PAGE = f"<|im_start|>user\n{_IMAGE}Describe the image.<|im_end|><|endoftext|>"
_QUERY_PADDING = "<|endoftext|>" * 10  # ColBERT's query augmentation: more vectors with which a query can match


def read_pooling(
    folder: Path, config: dict[str, Any], task: TaskSetting, tensor_names: Callable[[], list[str]]
) -> Pooling | None:
    """Returns None for a model that generates text."""
    architecture = str(next(iter(config.get("architectures") or ()), ""))
    late_interaction = config.get("model_type") == "colqwen2" or architecture.startswith("ColQwen2")
    own = "token-embed" if late_interaction else "rerank" if architecture.endswith("SequenceClassification") else None
    if own and task not in ("auto", "pooling", own):
        raise SetupError(f"--task is {task}, but the checkpoint is a {architecture or 'ColQwen2'}, which needs {own}.")
    match own or task:
        case "embed" | "pooling":
            return Pooling("embed")
        case "rerank" if "score.weight" in tensor_names():
            return Pooling("rerank", "score", 1)
        case "rerank":
            if (labels := config.get("classifier_from_token", ["no", "yes"])) != ["no", "yes"]:
                raise SetupError(f'classifier_from_token is {labels}, but only ["no", "yes"] is supported.')
            return Pooling("rerank")
        case "token-embed":
            return _late_interaction(folder, config)
    return None


def _late_interaction(folder: Path, config: dict[str, Any]) -> Pooling:
    """ColQwen2 has two layouts, whose libraries differ. Each checkpoint is run as its own library would run it."""
    processor = read_json(folder / "processor_config.json", required=False)
    before, image, after = (processor.get("visual_prompt_prefix") or _PAGE).partition(_IMAGE)
    if not image:
        raise SetupError(f"In processor_config.json, visual_prompt_prefix must hold {_IMAGE}.")
    size = config.get("embedding_dim", 128)
    colpali_engine = Pooling("token-embed", "custom_text_proj", size, True, ("", _QUERY_PADDING), (before, after))
    if config.get("model_type") != "colqwen2":
        return colpali_engine
    query = (processor.get("query_prefix") or "Query: ", f"{_QUERY_PADDING}\n")
    return replace(colpali_engine, projection="embedding_proj_layer", around_query=query, plain_positions=True)
