"""The retrieval routes. They need a model whose task is embed, rerank or token-embed."""

import asyncio
import base64
import json
import time
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import Body, Response

from deployments.api.http.model_names import adapter_named
from deployments.api.http.routing import Accepted, api_router
from deployments.api.openai.envelope import total_usage
from deployments.api.openai.errors import OpenAiError
from deployments.api.openai.retrieval import replies
from deployments.api.openai.retrieval.embeddings import EmbeddingRequest, PoolingRequest
from deployments.api.openai.retrieval.fields import RetrievalFields
from deployments.api.openai.retrieval.scoring import RerankRequest, ScoreRequest
from deployments.ingress.errors import wrong_task
from deployments.ingress.exchange import Exchange
from deployments.ingress.prepare import Prepared
from deployments.ingress.threads import aside_if_large
from engine.checkpoint.spec import Pooling
from engine.errors import RequestError
from engine.output.events import Usage
from engine.output.readouts import Vectors, pooled, similarity
from engine.prompt.chat import Chat
from engine.prompt.options import Options

router = api_router("Retrieval", OpenAiError)

_VLLM_TASKS = {"embed": "embed", "token-embed": "token_embed", "rerank": "classify"}
_INPUT = [{"input": ["A red square.", "A blue circle."]}]
_DOCUMENTS = ["A red square.", "A blue circle."]


class _Results(NamedTuple):
    vectors: list[Vectors]
    head: dict[str, Any]  # all of the reply but its list


@router.post("/v1/embeddings", response_model=replies.EmbeddingReply)
async def embeddings(body: Annotated[EmbeddingRequest, Body(examples=_INPUT)], exchange: Accepted) -> Response:
    """One vector of unit length for each input."""
    if (task := _pooling(exchange).task) != "embed":
        raise wrong_task(task, "Use /v1/score or /v1/rerank, or /pooling for its raw output.")
    return await _vectors(body, exchange, "embedding", "embedding")


@router.post("/pooling", response_model=replies.PoolingReply)
async def pooling(body: Annotated[PoolingRequest, Body(examples=_INPUT)], exchange: Accepted) -> Response:
    """The model's output for each input. With token-embed, that is a vector for each token."""
    task = _pooling(exchange).task
    if body.task not in (None, _VLLM_TASKS[task]):
        raise wrong_task(task, f"It gives {_VLLM_TASKS[task]}, and not {body.task}.")
    return await _vectors(body, exchange, "pooling", "data")


@router.post("/v1/score", response_model=replies.ScoreReply)
@router.post("/score", include_in_schema=False)
async def score(
    body: Annotated[ScoreRequest, Body(examples=[{"queries": "red", "documents": _DOCUMENTS}])], exchange: Accepted
) -> Response:
    """How well each document answers its query: a reranker's probability, a cosine, or ColQwen's MaxSim."""
    scores, head = await _scores(body, exchange, "score")
    return await _reply(head, "data", ({"index": i, "object": "score", "score": s} for i, s in enumerate(scores)))


@router.post("/v1/rerank", response_model=replies.RerankReply)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(
    body: Annotated[RerankRequest, Body(examples=[{"query": "red", "documents": _DOCUMENTS}])], exchange: Accepted
) -> Response:
    """The documents in order of their scores, with the best first."""
    documents = body.documents if isinstance(body.documents, list) else [body.documents]
    scores, head = await _scores(body, exchange, "rerank")

    def result(index: int) -> replies.RerankResult:
        ranked, given = replies.RerankResult(index=index, relevance_score=scores[index]), documents[index]
        if body.return_documents:
            text, parts = (given, None) if isinstance(given, str) else (None, given["content"])
            ranked["document"] = {"text": text, "multi_modal": parts}
        return ranked

    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    return await _reply(head, "results", map(result, best))


def _pooling(exchange: Exchange) -> Pooling:
    if not (found := exchange.service.spec.pooling):
        raise wrong_task("generate", "Start a server for a retrieval model, with --task embed, rerank or token-embed.")
    return found


async def _vectors(body: EmbeddingRequest, exchange: Exchange, kind: str, field: str) -> Response:
    spec, settings = exchange.service.spec, exchange.service.settings
    if body.dimensions and body.dimensions > spec.pooled_size:
        raise RequestError(f"dimensions is {body.dimensions}, but the model gives {spec.pooled_size}.", "dimensions")
    translate = partial(body.chats, _pooling(exchange), settings)
    prompts = await _prepare(body, await aside_if_large(exchange.body_bytes, translate), exchange)
    body.input = body.messages = None  # they may hold megabytes, and the request may wait long
    results = await _run(body, prompts, exchange, "embd", body.dimensions, body.use_activation)

    def item(index: int, rows: Vectors) -> dict[str, Any]:
        if body.encoding_format == "base64":
            return {"index": index, "object": kind, field: base64.b64encode(rows.astype("<f4").tobytes()).decode()}
        return {"index": index, "object": kind, field: (rows if spec.task == "token-embed" else rows[0]).tolist()}

    return await _reply(results.head, "data", (item(*each) for each in enumerate(results.vectors)))


async def _scores(
    body: ScoreRequest | RerankRequest, exchange: Exchange, name: str
) -> tuple[list[float], dict[str, Any]]:
    translate = partial(body.pairs, _pooling(exchange), exchange.service.settings)
    chats, num_queries = await aside_if_large(exchange.body_bytes, translate)
    prompts = await _prepare(body, chats, exchange)
    vectors, head = await _run(body, prompts, exchange, name, None, body.use_activation or num_queries > 0)
    if not num_queries:
        return [float(rows[0, 0]) for rows in vectors], head
    documents = enumerate(vectors[num_queries:])
    return await asyncio.to_thread(lambda: [similarity(vectors[i % num_queries], rows) for i, rows in documents]), head


async def _prepare(body: RetrievalFields, chats: list[Chat], exchange: Exchange) -> list[Prepared]:
    service = exchange.service
    adapter = adapter_named(body.model, service.spec.adapters, service.settings)
    options = Options(adapter_id=adapter, priority=body.priority, cache_salt=body.cache_salt)
    if body.truncate_prompt_tokens is not None:
        limit = (await service.model.limits()).max_input_tokens
        chats = [body.truncated(chat, limit) for chat in chats]
    return await exchange.prepare_for_pooling(chats, options)


async def _run(
    body: RetrievalFields,
    prompts: list[Prepared],
    exchange: Exchange,
    name: str,
    dimensions: int | None,
    activation: bool,
) -> _Results:
    service, outputs = exchange.service, await exchange.pool(prompts)
    usages = [Usage(len(p.request.token_ids), 0, o.cached_tokens) for p, o in zip(prompts, outputs, strict=True)]
    model = adapter_named(body.model, service.spec.adapters, service.settings) or service.settings.model_names[0]
    head = {"id": f"{name}-{exchange.record.id}", "object": "list", "created": int(time.time()), "model": model}
    vectors = await asyncio.to_thread(lambda: [pooled(service.spec, each, dimensions, activation) for each in outputs])
    return _Results(vectors, head | {"usage": total_usage(usages, n=1)})


async def _reply(head: dict[str, Any], field: str, items: Iterable[Any]) -> Response:
    """Items are encoded one by one on a thread, since one call for millions of numbers would hold up the event loop."""
    listed = await asyncio.to_thread(lambda: ",".join(json.dumps(item, separators=(",", ":")) for item in items))
    return Response(f'{json.dumps(head)[:-1]}, "{field}": [{listed}]}}', media_type="application/json")
