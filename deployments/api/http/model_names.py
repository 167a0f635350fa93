"""Which model a request names: the base model, or one of its adapters."""

import posixpath
from typing import Any

from deployments.ingress.errors import ApiError
from deployments.settings import Settings


def adapter_named(name: Any, adapters: tuple[str, ...], settings: Settings) -> str | None:
    """None means the base model. With adapters an unknown name is refused, since it may be one that is misspelt."""
    if name in adapters:
        return name
    if adapters and not _names_the_base(name, settings):
        message = f"There is no model {name!r:.100}; there are {', '.join(settings.model_names + adapters)}."
        raise ApiError(404, f"{message} --served-model-name gives the model more names.", code="model_not_found")
    return None


def _names_the_base(name: Any, settings: Settings) -> bool:
    """--model-id is kept as an absolute path, so a folder's name as it was typed is only the end of it."""
    if name in (None, "", "tgi", settings.model_id, *settings.model_names):
        return True
    return isinstance(name, str) and settings.model_id.endswith("/" + posixpath.normpath(name).lstrip("./~"))
