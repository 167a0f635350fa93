"""The bodies of `POST /v1/embeddings` and `POST /pooling`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, model_validator

from deployments.api.http.body import validate
from deployments.api.openai.chat.request import ChatMessage
from deployments.api.openai.retrieval.fields import Document, RetrievalFields, each_of
from deployments.settings import Settings
from engine.checkpoint.spec import Pooling
from engine.errors import RequestError
from engine.prompt.chat import Chat, Message, Part, PromptEnd
from engine.prompt.retrieval import as_written, embedding_chat, late_interaction_chat

_Chats = list[ChatMessage] | list[list[ChatMessage]]
_Inputs = str | list[int] | Document | list[str | list[int] | Document] | _Chats


class EmbeddingRequest(RetrievalFields):
    unsupported = RetrievalFields.unsupported | {
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "chat_template_kwargs": [{}],
    }
    input: Annotated[Any, PlainValidator(lambda value: value, json_schema_input_type=_Inputs | None)] = None
    """One input or a list of them. Each is text, token ids, an object with `content` parts, or a chat."""
    messages: Annotated[Any, PlainValidator(lambda value: value, json_schema_input_type=_Chats | None)] = None
    """One chat or a list of chats, in place of `input`. A system message is the instruction."""
    dimensions: Annotated[int, Field(ge=1)] | None = None
    """Keeps only a vector's first values, and normalizes those."""
    encoding_format: Literal["float", "base64"] = "float"
    """base64 gives the bytes of little-endian float32 values."""
    add_generation_prompt: bool | None = None
    """If this or `continue_final_message` is given, a chat goes through the checkpoint's template, as in vLLM."""
    continue_final_message: bool | None = None
    """Whether the template leaves the last message open."""
    add_special_tokens: bool | None = None
    """Whether the tokenizer adds its own closing token. Default: yes, except for a chat that uses the template."""

    @model_validator(mode="before")
    @classmethod
    def _older_name(cls, data: Any) -> Any:
        """vLLM used to call `use_activation` this."""
        return {"use_activation": data.get("normalize")} | data if isinstance(data, dict) else data

    def chats(self, pooling: Pooling, settings: Settings) -> list[Chat]:
        if (self.input is None) == (self.messages is None):
            raise RequestError("The body must have either input or messages.", "input")
        if self.add_generation_prompt and self.continue_final_message:
            name = "continue_final_message"
            raise RequestError(f"{name} and add_generation_prompt cannot both be true.", name)
        name, value = ("messages", self.messages) if self.input is None else ("input", self.input)
        inputs = each_of(value, name, settings, single=_are_ids(value) or _is_chat(value))
        chats = [self._chat(item, where, pooling, settings) for where, item in inputs.items()]
        special = self.add_special_tokens
        return chats if special is None else [replace(chat, add_special_tokens=special) for chat in chats]

    def _chat(self, value: Any, where: str, pooling: Pooling, settings: Settings) -> Chat:
        if self.messages is not None or _is_chat(value):
            return self._from_messages(value, where, pooling, settings)
        written = isinstance(value, str) and (value.startswith("<|im_start|>") or value.endswith("<|endoftext|>"))
        if self.instruction and (written or _are_ids(value)):
            raise RequestError(f"{where} is a whole prompt, so there is no place for the instruction.", "instruction")
        if _are_ids(value):
            if not all(type(token_id) is int for token_id in value):
                raise RequestError(f"{where} mixes token ids with other values.", where)
            return Chat([Message("user", [], where=where)], form="raw", token_ids=value)
        if written:
            return as_written([value])  # vLLM applies no template, so its users write the whole prompt
        return _plain(pooling, self.document(value, where, settings), self.instruction)

    def _from_messages(self, value: Any, where: str, pooling: Pooling, settings: Settings) -> Chat:
        if not isinstance(value, list) or not value:
            raise RequestError(f"{where} must be a list of at least one message.", where)
        given = {f"{where}[{i}]": validate(ChatMessage, each, f"{where}[{i}]") for i, each in enumerate(value)}
        sources = self.sources({place: message.content for place, message in given.items()}, settings)
        messages = [message.as_message(place, sources) for place, message in given.items()]
        *system, last = messages
        instruction = [part for message in system for part in message.parts]
        one_question = last.role == "user" and all(message.role in ("system", "developer") for message in system)
        asks_for_template = self.add_generation_prompt is not None or self.continue_final_message is not None
        if one_question and not asks_for_template and all(isinstance(part, str) for part in instruction):
            if instruction and self.instruction:
                raise RequestError("instruction and a system message say the same thing. Send one.", "instruction")
            return _plain(pooling, list(last.parts), "".join(map(str, instruction)) or self.instruction)
        if self.instruction:
            raise RequestError("A chat that goes through the template takes no instruction field.", "instruction")
        form: PromptEnd = "generation" if self.add_generation_prompt else "closed"
        return Chat(messages, form="continued" if self.continue_final_message else form)


class PoolingRequest(EmbeddingRequest):
    task: Literal["embed", "token_embed", "classify"] | None = None
    """What is wanted, by vLLM's name. It must be what the server's model gives."""


def _plain(pooling: Pooling, parts: list[Part], instruction: str | None) -> Chat:
    if pooling.task == "embed":
        return embedding_chat(parts, instruction)
    if instruction:
        raise RequestError(f"A model with the task {pooling.task} takes no instruction here.", "instruction")
    return late_interaction_chat(pooling, parts) if pooling.task == "token-embed" else as_written(parts)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]
