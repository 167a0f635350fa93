"""`OutputParser`: from one answer's outputs to its events."""

from collections.abc import Iterable

from engine.output.events import Event, Finish, Reasoning, Text, Usage
from engine.output.reasoning import ReasoningParser
from engine.output.tool_calls import ToolCallParser
from engine.output.xml_calls import XmlCallParser
from engine.types import Output, Request


class OutputParser:
    def __init__(self, request: Request) -> None:
        shape, self._params = request.output_shape, request.sampling
        self._reasoning = ReasoningParser() if shape.reasoning else None
        self._calls: ToolCallParser | XmlCallParser | None = None
        if shape.tool_calls:
            self._calls = XmlCallParser(shape.xml_tools) if shape.xml_tools else ToolCallParser()
        self._fixed_form, self._prompt_tokens = shape.fixed_form, len(request.token_ids)
        self._output_tokens = self._cached_tokens = 0

    def parse(self, outputs: Iterable[Output]) -> list[Event]:
        """The events that the answer's next outputs add."""
        events: list[Event] = []
        for output in outputs:
            events.append(output)
            self._output_tokens += 1
            self._cached_tokens += output.cached_tokens
            text, last = "" if output.token_id is None else output.text, output.finish_reason is not None
            if self._reasoning:
                thought, text = self._reasoning.push(text, last)
                events += [Reasoning(thought)] if thought else []
            if self._calls:
                events += self._calls.push(text, last)
            elif text:
                events.append(Text(text))
            if last:
                named = output.token_id in self._params.stop_token_ids - self._params.eos_token_ids
                finish = self._finish(output)
                finish.stop_string, finish.stop_token_id = output.stop_string, output.token_id if named else None
                finish.retries, finish.discarded_tokens = len(output.discarded), sum(output.discarded)
                events.append(finish)
        return events

    def _finish(self, output: Output) -> Finish:
        """A caller's stop that leaves JSON or a call unfinished counts as `length`, so that `stop` means valid."""
        thought = self._reasoning.num_tokens if self._reasoning else 0
        usage, calls = Usage(self._prompt_tokens, self._output_tokens, self._cached_tokens, thought), self._calls
        if output.finish_reason != "stop":
            return Finish(output.finish_reason or "length", usage)
        if calls and (calls.inside_call or calls.count):
            return Finish("length" if calls.inside_call else "tool_calls", usage)
        cut_short = self._fixed_form and output.token_id not in self._params.eos_token_ids
        return Finish("length" if cut_short else "stop", usage)
