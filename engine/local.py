"""The whole engine in one process, without Ray."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.config import EngineConfig
from engine.core import EngineCore
from engine.errors import RequestError
from engine.media.base import Media, MediaPolicy, Sizing
from engine.media.images import ImageFile
from engine.media.video.frames import FrameList, Timing
from engine.output.detokenizer import TextStream
from engine.prompt.builder import Message, RequestBuilder
from engine.prompt.options import Options
from engine.runtime.ranks import ProcessRanks, ThreadRanks
from engine.runtime.runner import OpenWeights, open_files
from engine.scheduling.scheduler import Scheduler
from engine.tokenizer import Tokenizer
from engine.types import Limits, Output, Request

__all__ = ["Completion", "Engine", "EngineConfig", "Options"]

# Each with a "role", and a "content" of text or a list of parts: text, an image's bytes, or a list of a video's frames.
Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Completion:
    prompt_tokens: int
    outputs: list[Output]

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
        return bool(self.unread) or super().has_work

    def cancel(self, request_id: str) -> None:
        self.unread.pop(request_id, None)
        super().cancel(request_id)


class Engine:
    """The server's step loop and runners, driven by the caller."""

    def __init__(self, config: EngineConfig, weights: OpenWeights = open_files) -> None:
        self.spec = config.read_spec()
        self.tokenizer = Tokenizer(config.checkpoint.metadata_folder())
        self._builder = RequestBuilder(self.spec, self.tokenizer)
        several_gpus = config.device == "cuda" and config.num_shard > 1
        self.ranks = ProcessRanks(config, weights) if several_gpus else ThreadRanks(config, weights)
        self.limits = self.ranks.limits
        self.scheduler = _PacedScheduler(self.limits)
        self.core = EngineCore(self.scheduler, self.ranks)

    def chat(self, messages: Chat, options: Options | None = None) -> Completion:
        return self.generate([self.request(messages, options)])[0]

    def request(self, messages: Chat, options: Options | None = None) -> Request:
        parsed = []
        for i, message in enumerate(messages):
            content = [message["content"]] if isinstance(message["content"], str) else message["content"]
            parts = [self._part(part, f"messages[{i}].content[{j}]") for j, part in enumerate(content)]
            role = "system" if message["role"] == "developer" else message["role"]
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            parsed.append(Message(role, parts, reasoning, f"messages[{i}]"))
        return self._builder.build(parsed, options or Options(), self.limits)

    def _part(self, part: Any, name: str) -> str | Media:
        if isinstance(part, str):
            return part
        if isinstance(part, bytes):
            return ImageFile(part, self.spec.vision, name)
        if isinstance(part, list) and all(isinstance(frame, bytes) for frame in part):
            policy = MediaPolicy(context_tokens=self.limits.max_input_tokens)
            return FrameList(part, self.spec.vision, name, Sizing(), Timing(), policy)
        raise RequestError(f"{name} must be text, or an image file's bytes, or a list of those of frames.", "messages")

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Run requests to their ends, batched."""
        completions = {request.id: Completion(len(request.token_ids), []) for request in requests}
        if len(completions) < len(requests):
            raise RequestError("A request is listed twice. Make one with `request` for each answer.")
        if self.scheduler.waiting or self.scheduler.running or self.scheduler.unread:
            raise RuntimeError("Requests that were given to `add` are still in progress.")
        try:
            for request in requests:
                self.add(request)
            while self.core.has_work:
                for request_id, output in self.step(plan_ahead=True).items():
                    completions[request_id].outputs.append(output)
        finally:
            for request in requests:
                self.scheduler.cancel(request.id)
        return list(completions.values())

    def add(self, request: Request) -> None:
        rules = request.sampling
        self.core.add(request, TextStream(self.tokenizer, rules.stop, rules.skip_special_tokens))

    def step(self, plan_ahead: bool = False) -> dict[str, Output]:
        """Run one step, unless the last has tokens left over. Returns at most one new token for each request id.

        `plan_ahead` keeps a GPU busy between calls, and then an `add` or a `cancel` takes effect one step later.
        """
        scheduler = self.scheduler
        if not scheduler.unread:
            for request_id, output in self.core.step(plan_ahead).outputs:
                scheduler.unread.setdefault(request_id, deque()).append(output)
        outputs = {request_id: unread.popleft() for request_id, unread in scheduler.unread.items()}
        scheduler.unread = {request_id: unread for request_id, unread in scheduler.unread.items() if unread}
        return outputs

    def close(self) -> None:
        """Free the model's memory, and end any threads or processes."""
        self.ranks.close()
