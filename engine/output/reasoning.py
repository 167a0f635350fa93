"""Splitting a thinking model's answer, as it arrives, into its reasoning and what follows."""

from engine.tags import THINKING_ENDS


class ReasoningParser:
    """For an answer whose prompt has opened the reasoning. New lines around the closing tag belong to neither part."""

    def __init__(self) -> None:
        self._held = ""
        self._ended = self._answering = False

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning that is now final, and the answer's text."""
        reasoning = ""
        if not self._ended:
            reasoning, tag, text = (self._held + text).partition(THINKING_ENDS)
            self._ended, self._held = bool(tag), ""
            if tag:
                reasoning = reasoning.rstrip("\n")
            elif not last:
                begun = next(n for n in range(len(THINKING_ENDS), -1, -1) if reasoning.endswith(THINKING_ENDS[:n]))
                safe = len(reasoning[: len(reasoning) - begun].rstrip("\n"))
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if not self._answering:
            text = text.lstrip("\n")
            self._answering = bool(text)
        return reasoning, text
