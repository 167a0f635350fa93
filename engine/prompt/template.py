"""Rendering a chat with a checkpoint's template, so that no message is left out."""

import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from engine.errors import RequestError, SetupError
from engine.prompt.chat import EFFORTS, Chat
from engine.prompt.refusals import QUESTION, Turn, blame
from engine.prompt.thinking import with_thinking_if_budgeted
from engine.tags import FUNCTION_BEGINS, NAME_ENDS, PARAMETER_BEGINS, THINKING_ENDS
from engine.tokenizer import TemplateRefusal, Tokenizer

# The arguments of transformers' `apply_chat_template`, which a request may not set as a template's variables.
RESERVED_VARIABLES = frozenset(
    "messages conversation conversations tools documents chat_template add_generation_prompt continue_final_message "
    "tokenize padding truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs "
    "self open_answer continue_last".split()
)

_HIDDEN, _SYSTEM, _END = (f"\0{uuid.uuid4().hex}\0" for _ in range(3))
# The template is given such a system message as a tool's result. As a plain message of the user's, it would make Qwen's
# templates drop the reasoning that comes before it.
_BEFORE_SYSTEM, _AFTER_SYSTEM = f"<tool_response>{_SYSTEM}", f"{_END}</tool_response>"


def verbatim(text: str) -> str:
    """A template would take all that comes before a `</think>` in this text for reasoning, and drop it."""
    return text.replace(THINKING_ENDS, f"<{_HIDDEN}{THINKING_ENDS[1:]}")


def with_template_defaults(chat: Chat, defaults: Mapping[str, Any], thinking_budget: int | None = None) -> Chat:
    """Fills in the variables that the chat leaves open. An effort or a budget asks for thinking, whatever they say."""
    if not defaults or chat.form == "raw":
        return chat
    chat, variables = with_thinking_if_budgeted(chat, thinking_budget), dict(defaults)
    thinking = variables.pop("enable_thinking", None)
    if chat.reasoning_effort:
        variables.pop("reasoning_effort", None)
    if chat.thinking is not None or chat.reasoning_effort or "enable_thinking" in chat.template_variables:
        thinking = chat.thinking
    return replace(chat, thinking=thinking, template_variables=variables | dict(chat.template_variables))


class ChatTemplate:
    """Some templates skip a system message that is not the first, and some refuse it. It gets a turn of its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.default_system = tokenizer, tokenizer.default_system
        self._verdicts: dict[tuple[tuple[str, ...], int], bool] = {}
        if defaults := tokenizer.template_defaults:
            self._check_defaults(defaults)

    def _check_defaults(self, defaults: Mapping[str, Any]) -> None:
        """A mistake in them would otherwise be reported to every client, as a fault of its request."""
        if reserved := sorted(RESERVED_VARIABLES & defaults.keys()):
            raise SetupError(f"--default-chat-template-kwargs may not set {reserved[0]}, which the server sets.")
        if not isinstance(defaults.get("enable_thinking"), bool | None):
            raise SetupError("In --default-chat-template-kwargs, enable_thinking must be true or false.")
        try:
            self._try([QUESTION], defaults)
        except TemplateRefusal as refusal:
            raise SetupError(f"The chat template refused --default-chat-template-kwargs: {refusal.reason}") from None

    def render(
        self,
        chat: Sequence[Turn],
        places: Sequence[str],
        open_answer: bool,
        continue_last: bool,
        variables: Mapping[str, Any],
        tools: Sequence[dict[str, Any]] = (),
    ) -> str:
        """`places` has each turn's place in the request. `tools` are for a template that `writes_xml_calls`."""
        turns, disguised = [], []
        for index, (turn, where) in enumerate(zip(chat, places, strict=True)):
            role, last = turn["role"], index == len(chat) - 1
            if not self._has_place_for(role, first=not index, last=last):
                if role != "system":
                    raise _left_out(where, role)
                turn = _disguised(turn, closed=not (continue_last and last))
                disguised.append(where)
            turns.append(self._shaped(turn))
        wanted = {name: value for name, value in variables.items() if name in self._words}
        wanted |= {"tools": list(tools)} if tools else {}
        try:
            text = self._tokenizer.render(turns, open_answer, continue_last, **wanted)
        except TemplateRefusal as refusal:
            raise blame(refusal.reason, self._try, turns, places, wanted, _is_question) from None
        if disguised:
            text = text.replace(f"<|im_start|>user\n{_BEFORE_SYSTEM}", "<|im_start|>system\n")
            if _SYSTEM in text or text.count(_AFTER_SYSTEM) < len(disguised) - continue_last:
                raise _left_out(disguised[0], "system")
        return text.replace(_AFTER_SYSTEM, "").replace(_HIDDEN, "")

    @cached_property
    def writes_xml_calls(self) -> bool:
        """Whether the template itself lists tools, and writes their calls in the XML notation."""
        tool = {"name": "tool0", "description": "described0", "parameters": {"type": "object", "properties": {}}}
        call = {"type": "function", "function": {"name": "tool0", "arguments": {"key0": "value0"}}}
        turns = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with suppress(TemplateRefusal):
            text = self._try(turns, {"tools": [{"type": "function", "function": tool}]})
            written = f"{FUNCTION_BEGINS}tool0{NAME_ENDS}{PARAMETER_BEGINS}key0{NAME_ENDS}"
            return "described0" in text and written in text
        return False

    @property
    def has_efforts(self) -> bool:
        """Whether the template has levels of effort."""
        return bool(self._efforts)

    def nearest_effort(self, effort: str) -> str:
        """Of the efforts that the template takes. Between two that are as near, it is the greater."""
        return min(reversed(self._efforts), key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)))

    @cached_property
    def _efforts(self) -> list[str]:
        taken = []
        for effort in EFFORTS if "reasoning_effort" in self._words else ():
            with suppress(TemplateRefusal):
                self._try([QUESTION], {"reasoning_effort": effort, "enable_thinking": True})
                taken.append(effort)
        return taken

    def _try(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        return self._tokenizer.render(list(map(self._shaped, turns)), **variables)

    @cached_property
    def _words(self) -> frozenset[str]:
        """Every variable that the template reads is among these."""
        return frozenset(re.findall(r"\w+", str(self._tokenizer.template))) - RESERVED_VARIABLES

    def _has_place_for(self, role: str, first: bool, last: bool) -> bool:
        if role == "user":  # a template that is made for one task may put its own question in place of the last
            return last or self._keeps(("user", "assistant", "user"), 0)
        if role == "system" and first:
            return self._keeps(("system", "user"), 0)
        return self._keeps(("user", role, "user"), 1)

    def _keeps(self, roles: tuple[str, ...], index: int) -> bool:
        """Whether that turn of a chat with these roles is in the prompt."""
        if (roles, index) not in self._verdicts:
            chat = [self._shaped({"role": role, "content": f"turn{i}"}) for i, role in enumerate(roles)]
            try:
                kept = f"turn{index}" in self._tokenizer.render(chat)
            except RequestError:  # a refusal drops nothing in silence, but a system turn can be saved from it
                kept = roles[index] != "system" or not index
            self._verdicts[roles, index] = kept
        return self._verdicts[roles, index]

    def _shaped(self, turn: Turn) -> Turn:
        return _as_parts(turn) if self._reads_only_parts else turn

    @cached_property
    def _reads_only_parts(self) -> bool:
        def shows(turn: Turn) -> bool:
            with suppress(RequestError):
                return "turn0" in self._tokenizer.render([turn])
            return False

        turn = {"role": "user", "content": "turn0"}
        return not shows(turn) and shows(_as_parts(turn))


def _as_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _disguised(turn: Turn, closed: bool) -> Turn:
    content, after = turn["content"], _AFTER_SYSTEM if closed else ""
    if isinstance(content, str):
        return {"role": "user", "content": _BEFORE_SYSTEM + content + after}
    before_part, after_part = ({"type": "text", "text": text} for text in (_BEFORE_SYSTEM, after))
    return {"role": "user", "content": [before_part, *content, after_part]}


def _is_question(turn: Turn) -> bool:
    """Whether the turn is the user's own, and not a system message in disguise."""
    content = turn["content"]
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content[:1])
    return turn["role"] == "user" and not text.startswith(_BEFORE_SYSTEM)


def _left_out(where: str, role: str) -> RequestError:
    return RequestError(f"The model's chat template has no place for {where}, whose role is {role}.", where)
