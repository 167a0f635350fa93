"""The bodies of `POST /v1/score` and `POST /v1/rerank`."""

from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, ConfigDict, Field, PlainValidator

from deployments.api.http.body import ApiObject
from deployments.api.openai.retrieval.fields import Document, RetrievalFields, each_of
from deployments.settings import Settings
from engine.checkpoint.spec import Pooling
from engine.errors import RequestError
from engine.prompt.chat import Chat
from engine.prompt.retrieval import embedding_chat, late_interaction_chat, rerank_chat

_One = Annotated[Any, PlainValidator(lambda value: value, json_schema_input_type=str | Document)]
_Some = Annotated[
    Any, PlainValidator(lambda value: value, json_schema_input_type=str | Document | list[str | Document])
]


class Pairs(NamedTuple):
    """The prompts that a request's scores need. With `num_queries` of 0, each prompt holds a whole pair."""

    chats: list[Chat]  # the queries, and then the documents
    num_queries: int


class RerankerVariables(ApiObject):
    model_config = ConfigDict(extra="forbid")
    instruction: str | None = None
    """The same as the body's own `instruction`."""


class ScoringFields(RetrievalFields):
    unsupported = RetrievalFields.unsupported | {"max_tokens_per_query": [0], "max_tokens_per_doc": [0]}
    chat_template_kwargs: RerankerVariables = RerankerVariables()
    """Where vLLM's users may put the instruction."""

    def _pairs(self, asked: dict[str, Any], offered: dict[str, Any], pooling: Pooling, settings: Settings) -> Pairs:
        if len(asked) not in (1, len(offered)):
            raise RequestError(
                f"There are {len(asked)} queries for {len(offered)} documents. Send one, or one for each."
            )
        queries, documents = ([self.document(v, w, settings) for w, v in side.items()] for side in (asked, offered))
        instruction = self.chat_template_kwargs.instruction or self.instruction
        if pooling.task == "rerank":
            if self.truncate_prompt_tokens is not None and self.truncation_side == "left":
                raise RequestError(
                    "truncation_side left would cut the query out of a reranker's prompt.", "truncation_side"
                )
            pairs = zip(queries * (len(documents) // len(queries)), documents, strict=True)
            return Pairs([rerank_chat(query, document, instruction) for query, document in pairs], 0)
        if pooling.task == "embed":
            return Pairs(
                [*(embedding_chat(q, instruction) for q in queries), *map(embedding_chat, documents)], len(queries)
            )
        if instruction:
            raise RequestError("A model with the task token-embed takes no instruction.", "instruction")
        chats = [late_interaction_chat(pooling, query) for query in queries]
        return Pairs(chats + [late_interaction_chat(pooling, each, query=False) for each in documents], len(queries))


class ScoreRequest(ScoringFields):
    queries: _Some = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    """One query, or one for each document. It may also be called `text_1` or `data_1`."""
    documents: _Some = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))
    """One document or a list. It may also be called `text_2`, `data_2` or `items`."""

    def pairs(self, pooling: Pooling, settings: Settings) -> Pairs:
        queries, documents = each_of(self.queries, "queries", settings), each_of(self.documents, "documents", settings)
        return self._pairs(queries, documents, pooling, settings)


class RerankRequest(ScoringFields):
    query: _One
    """Text, or an object with `content` parts."""
    documents: _Some
    """The candidates, each in the same form."""
    top_n: Annotated[int, Field(ge=0)] = 0
    """How many of the best to return. 0 returns all."""
    return_documents: bool = True
    """false leaves each result's document out of the reply, which spares sending images back."""

    def pairs(self, pooling: Pooling, settings: Settings) -> Pairs:
        return self._pairs({"query": self.query}, each_of(self.documents, "documents", settings), pooling, settings)
