"""The replies of the retrieval routes."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from deployments.api.openai.envelope import CompletionUsage


class _Reply(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: CompletionUsage


class Embedding(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingReply(_Reply):
    data: list[Embedding]


class Pooled(TypedDict):
    index: int
    object: Literal["pooling"]
    data: list[list[float]] | list[float] | str


class PoolingReply(_Reply):
    data: list[Pooled]


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreReply(_Reply):
    data: list[Score]


class RankedDocument(TypedDict):
    text: str | None
    multi_modal: list[dict[str, Any]] | None


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedDocument]


class RerankReply(_Reply):
    results: list[RerankResult]
