"""OpenAI's routes."""

import time
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from deployments.api.http.model_names import names_the_base
from deployments.api.http.routing import Authorized, api_router, streams
from deployments.api.openai.chat.replies import ChatCompletion, ChatCompletionChunk
from deployments.api.openai.chat.route import chat_completions
from deployments.api.openai.completions.replies import TextCompletion
from deployments.api.openai.completions.route import completions
from deployments.api.openai.errors import OpenAiError
from deployments.api.openai.responses.replies import ResponseEvent, ResponseObject
from deployments.api.openai.responses.route import responses

_STARTED = int(time.time())


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    parent: NotRequired[str]  # an adapter's base model
    root: NotRequired[str]  # where an adapter that was loaded while serving came from


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


router = api_router("OpenAI", OpenAiError)
router.post("/v1/chat/completions", response_model=ChatCompletion, responses=streams(ChatCompletionChunk))(
    chat_completions
)
router.post("/v1/completions", response_model=TextCompletion, responses=streams(TextCompletion))(completions)
router.post("/v1/responses", response_model=ResponseObject, responses=streams(ResponseEvent))(responses)


@router.get("/v1/models")
async def models(service: Authorized) -> ModelList:
    """The model and its adapters. Clients poll this to learn that the server is up, so it is a 503 until then."""
    settings, limits = service.settings, await service.probe()
    length = limits.max_total_tokens if limits else settings.max_total_tokens
    base = settings.model_names[0]
    card = ModelCard(id=base, object="model", created=_STARTED, owned_by="qwen2vl-serve", max_model_len=length)
    cards: list[ModelCard] = [{**card, "id": name} for name in settings.model_names]
    cards += ({**card, "id": name, "parent": base} for name in service.spec.adapters)
    for name, stored in (await service.adapters.loaded() if service.adapters else {}).items():
        cards.append({**card, "id": name, "parent": base, "root": stored.source, "created": stored.created})
    return {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}", include_in_schema=False)
async def model(service: Authorized, name: str) -> ModelCard:
    if service.adapters and name not in service.spec.adapters and not names_the_base(name, service.settings):
        await service.adapters.find(name)  # clients ask this to learn whether an adapter is loaded
    cards = (await models(service))["data"]
    return next((card for card in cards if card["id"] == name), cards[0])
