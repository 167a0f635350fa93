"""Which model a request names: the base model, or one of its adapters."""

import posixpath
from typing import Any

from deployments.ingress.errors import ApiError
from deployments.settings import Settings


def adapter_named(name: Any, adapters: tuple[str, ...], settings: Settings) -> str | None:
    """None means the base model. With adapters an unknown name is refused, since it may be one that is misspelt.

    If adapters can be loaded while serving, that holds even while there is none. `Exchange.adapter` looks those up.
    """
    if may_name_an_adapter(name, adapters, settings):
        return str(name)
    if adapters and not names_the_base(name, settings):
        message = f"There is no model {name!r:.100}; there are {', '.join(settings.model_names + adapters)}."
        raise ApiError(404, f"{message} --served-model-name gives the model more names.", code="model_not_found")
    return None


def may_name_an_adapter(name: Any, adapters: tuple[str, ...], settings: Settings) -> bool:
    return name in adapters or (settings.allow_runtime_lora_updating and not names_the_base(name, settings))


def names_the_base(name: Any, settings: Settings) -> bool:
    """--model-id is kept as an absolute path, so a folder's name as it was typed is only the end of it."""
    if name in (None, "", "tgi", settings.model_id, *settings.model_names):
        return True
    return isinstance(name, str) and settings.model_id.endswith("/" + posixpath.normpath(name).lstrip("./~"))
