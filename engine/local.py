"""The whole engine in one process, without Ray."""

import shutil
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from weakref import WeakKeyDictionary, finalize

from engine.checkpoint.spec import BoxUnits
from engine.checkpoint.stored_adapters import check_name, folder_files, hub_files, store_adapter
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.errors import RequestError, SetupError
from engine.media.base import Description, Media, MediaPolicy
from engine.media.documents import open_document
from engine.media.source import MediaSource
from engine.output.boxes import Box, ImageChoice, find_boxes
from engine.output.detokenizer import Detokenizer
from engine.output.events import Answer, Event, collect
from engine.output.parser import OutputParser
from engine.output.readouts import Vectors, pooled
from engine.output.repair import check_streamable, run_with_repairs
from engine.prompt.builder import RequestBuilder, with_adapter
from engine.prompt.chat import Chat, Format, Message, Tool, ToolChoice
from engine.prompt.options import Options
from engine.prompt.template import with_template_defaults
from engine.runtime.ranks import ProcessRanks, ThreadRanks
from engine.runtime.runner import OpenWeights, open_files
from engine.scheduling.scheduler import Scheduler
from engine.tokenizer import Tokenizer
from engine.types import Limits, Output, Request, StoredAdapter, ToolCall

__all__ = [
    "Box",
    "Chat",
    "Completion",
    "Engine",
    "EngineConfig",
    "Format",
    "Message",
    "Options",
    "Tool",
    "ToolCall",
    "ToolChoice",
]

# A short way to write a chat. Each has a "role", and a "content" that is text or a list of parts.
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    prompt_tokens: int
    outputs: list[Output]

    @cached_property
    def answer(self) -> Answer:
        """The text split into reasoning, tool calls and the rest. `text` has all of it as the model wrote it."""
        return collect(vars(self).pop("_parser").parse(self.outputs))

    def boxes(self, units: BoxUnits | None = None, image: ImageChoice = None) -> list[Box]:
        """The answer's boxes and points, in the original pictures' pixels. `units` replaces the model family's."""
        tokenizer, media, own_units, thinks = vars(self)["_grounding"]
        return find_boxes(self.answer, tokenizer, media, units or own_units, image, thinks)

    @property
    def text(self) -> str:
        return "".join(output.text for output in self.outputs)

    @property
    def token_ids(self) -> list[int]:
        return [output.token_id for output in self.outputs if output.token_id is not None]

    @property
    def finish_reason(self) -> str | None:
        return self.outputs[-1].finish_reason

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache."""
        return self.outputs[0].cached_tokens


class _PacedScheduler(Scheduler):
    """With speculation a step can give a request several tokens. `Engine.step` hands them out one at a time."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.unread: dict[str, deque[Output]] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.unread or super().__contains__(request_id)

    @property
    def has_work(self) -> bool:
        return bool(self.unread or self.adapters.held) or super().has_work

    def cancel(self, request_id: str) -> None:
        self.unread.pop(request_id, None)
        super().cancel(request_id)


class Engine:
    """The server's step loop and runners, driven by the caller."""

    def __init__(self, config: EngineConfig, weights: OpenWeights = open_files) -> None:
        config = config.pinned()
        self.spec = config.read_spec()
        self.tokenizer = Tokenizer.from_config(config)
        self._builder = RequestBuilder(self.spec, self.tokenizer)
        several_gpus = config.device == "cuda" and config.num_shard > 1
        self.ranks = ProcessRanks(config, weights) if several_gpus else ThreadRanks(config, weights)
        self.limits = self.ranks.limits
        self.scheduler = _PacedScheduler(self.limits)
        self.core = EngineCore(self.scheduler, self.ranks)
        self._media: WeakKeyDictionary[Request, list[Description]] = WeakKeyDictionary()
        self._max_lora_rank = config.max_lora_rank
        self._adapter_store = TemporaryDirectory(prefix="qwen2vl-adapters-") if config.lora_slots else None
        self._adapters: dict[str, StoredAdapter] = {}

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that `Options.adapter_id` may have now."""
        return (*self.spec.adapters, *self._adapters)

    def load_lora_adapter(self, name: str, path: str | PathLike[str], load_inplace: bool = False) -> None:
        """`path` is a folder, or a Hub id with an optional @REVISION. With `load_inplace`, the name may be in use.

        A request keeps the adapter that its name stood for when it was made.
        """
        if not self._adapter_store:
            raise SetupError("To load adapters into a running engine, set allow_runtime_lora_updating in its config.")
        check_name(name, self.spec)
        if name in self._adapters and not load_inplace:
            raise SetupError(f"The adapter {name} is already loaded. To replace it, pass load_inplace=True.")
        folder, rank = Path(path).expanduser(), self._max_lora_rank
        files = folder_files(folder, str(path)) if folder.is_dir() else hub_files(name, str(path), self.spec, rank)
        stored = store_adapter(name, files, Path(self._adapter_store.name), self.spec, rank)
        finalize(stored, shutil.rmtree, stored.folder, ignore_errors=True)  # once no request refers to it either
        self._adapters[name] = stored

    def unload_lora_adapter(self, name: str) -> None:
        check_name(name, self.spec)
        if not self._adapters.pop(name, None):
            raise SetupError(f"There is no adapter {name} to unload.")

    def chat(self, messages: Chat | Messages, options: Options | None = None) -> Completion:
        if self.spec.pooling:
            raise RequestError(f"This model has the task {self.spec.task}, and generates no text. Call `pool`.")
        return self.generate([self.request(messages, options)])[0]

    def pool(self, chats: Sequence[Chat], options: Options | None = None) -> list[Vectors]:
        """A retrieval model's output for each prompt, as [rows, size]. `engine.prompt.retrieval` makes the prompts."""
        if not self.spec.pooling:
            raise RequestError("This model generates text. For vectors or scores, set `task` in its EngineConfig.")
        last = [each.outputs[-1] for each in self.generate([self.request(chat, options) for chat in chats])]
        if any(output.finish_reason == "error" for output in last):
            raise RuntimeError("The model's output was not finite. With float16 that is overflow: use bfloat16.")
        return [pooled(self.spec, output) for output in last]

    def stream(self, messages: Chat | Messages, options: Options | None = None) -> Iterator[Event]:
        """The answer's events as they come. Closing the iterator cancels the request."""
        parser = OutputParser(request := self.request(messages, options))
        check_streamable(request)

        def events() -> Iterator[Event]:
            with closing(self._run([request])) as outputs:
                for _, output in outputs:
                    yield from parser.parse([output])

        return events()

    def request(self, messages: Chat | Messages, options: Options | None = None) -> Request:
        chat = messages if isinstance(messages, Chat) else Chat(cast(Sequence[Message], messages))
        placed = [_message(each)._replace(where=f"messages[{i}]") for i, each in enumerate(chat.messages)]
        options, defaults = options or Options(), self.tokenizer.template_defaults
        chat = with_template_defaults(replace(chat, messages=placed), defaults, options.thinking_token_budget)
        if self.spec.language_model_only and not all(isinstance(part, str) for part in chat.parts):
            raise RequestError("This engine takes no images or videos, since language_model_only is set.", "messages")
        if stored := self._adapters.get(options.adapter_id or ""):
            options = replace(options, adapter_id=None)
        elif self._adapter_store and options.adapter_id not in (None, *self.adapters):
            loaded = ", ".join(self.adapters) or "none"
            raise RequestError(f"There is no adapter {options.adapter_id!r:.100}; loaded are {loaded}.", "adapter_id")
        chat = chat.with_media(self._open)
        prompt = self._builder.constrain(self._builder.prompt(chat, options, self.limits), chat)
        prompt = prompt._replace(request=with_adapter(prompt.request, stored))
        request = prompt.finish({item: item.decode() for item in prompt.distinct_media})
        self._media[request] = [item.describe() for item in prompt.media]
        return request

    def _open(self, part: Any, where: str) -> Media | list[Media]:
        policy = MediaPolicy(context_tokens=self.limits.max_input_tokens)
        if isinstance(part, bytes):
            return MediaSource("image", (), where).open_pages(open_document(part, where, policy), self.spec.vision)
        if isinstance(part, list) and all(isinstance(frame, bytes) for frame in part):
            return MediaSource("frames", (), where).open(part, self.spec.vision, policy)
        kinds = "text, or an image file's bytes, or a PDF's, or a list of those of frames"
        raise RequestError(f"{where} must be {kinds}.", "messages")

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Run requests to their ends, batched."""
        completions = {each.id: Completion(len(each.token_ids), []) for each in requests}
        for each in requests:
            media, thinks = self._media.get(each, []), each.output_shape.reasoning
            vars(completions[each.id]).update(  # not fields, so that `asdict` gives plain data
                _parser=OutputParser(each), _grounding=(self.tokenizer, media, self.spec.vision.box_units, thinks)
            )
        if len(completions) < len(requests):
            raise RequestError("A request is listed twice. Make one with `request` for each answer.")
        for completion, outputs in zip(completions.values(), run_with_repairs(requests, self._run), strict=True):
            completion.outputs.extend(outputs)
        return list(completions.values())

    def _run(self, requests: Sequence[Request]) -> Generator[tuple[str, Output], None, None]:
        if self.scheduler.waiting or self.scheduler.running or self.scheduler.unread or self.scheduler.adapters.held:
            raise RuntimeError("Requests that were given to `add` or `stream` are still in progress.")
        try:
            for request in requests:
                self.add(request)
            unfinished = len(requests)
            while unfinished and self.core.has_work:
                outputs = self.step(plan_ahead=True)
                unfinished -= sum(output.finish_reason is not None for output in outputs.values())
                while not unfinished and self.core.has_work:  # now, since the caller may then start other requests
                    self.core.step()
                yield from outputs.items()
        finally:
            for request in requests:
                self.scheduler.cancel(request.id)

    def add(self, request: Request) -> None:
        self.core.add(request, Detokenizer.of(self.tokenizer, request.sampling))

    def step(self, plan_ahead: bool = False) -> dict[str, Output]:
        """Run one step, unless the last has tokens left over. Returns at most one new token for each request id.

        `plan_ahead` keeps a GPU busy between calls, and then an `add` or a `cancel` takes effect one step later.
        """
        scheduler = self.scheduler
        if not scheduler.unread:
            self._read_adapters()
            for request_id, output in self.core.step(plan_ahead).outputs:
                scheduler.unread.setdefault(request_id, deque()).append(output)
        outputs = {request_id: unread.popleft() for request_id, unread in scheduler.unread.items()}
        scheduler.unread = {request_id: unread for request_id, unread in scheduler.unread.items() if unread}
        return outputs

    def _read_adapters(self) -> None:
        loads = deque(self.core.place_adapters())
        try:
            while loads:
                self.ranks.read_adapter(loads[0])
                self.core.adapter_loaded(loads.popleft())
        finally:
            for load in loads:  # after an error, which ends the requests that waited for these
                self.scheduler.adapters.failed(load)

    def close(self) -> None:
        """Free the model's memory, and end any threads or processes."""
        self.ranks.close()
        if self._adapter_store:
            self._adapter_store.cleanup()


def _message(given: Message | Mapping[str, Any]) -> Message:
    if isinstance(given, Message):
        return given._replace(parts=[given.parts]) if isinstance(given.parts, str) else given
    content, calls = given.get("content"), given.get("tool_calls") or []
    return Message(
        given["role"],
        [content] if isinstance(content, str) else content or [],
        given.get("reasoning_content") or given.get("reasoning"),
        [ToolCall(call["function"]["name"], call["function"].get("arguments"), call.get("id")) for call in calls],
        given.get("tool_call_id"),
    )
