"""Splitting a thinking model's answer, as it arrives, into its reasoning and what follows."""

from bisect import bisect_right

from engine.tags import THINKING_ENDS


class ReasoningParser:
    """For an answer whose prompt has opened the reasoning. New lines around the closing tag belong to neither part."""

    def __init__(self) -> None:
        self._held = ""
        self._ended = self._answering = False
        self._token_ends = [0]  # how long the reasoning is before its first token, and after each

    @property
    def num_tokens(self) -> int:
        """How many of the pushed tokens came before the tag."""
        return len(self._token_ends) - 1

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Takes one token's text. Returns the reasoning that is now final, and the answer's text."""
        reasoning = ""
        if not self._ended:
            self._token_ends.append(self._token_ends[-1] + len(text))
            reasoning, tag, text = (self._held + text).partition(THINKING_ENDS)
            self._ended, self._held = bool(tag), ""
            if tag:
                del self._token_ends[bisect_right(self._token_ends, self._token_ends[-1] - len(tag) - len(text)) :]
                reasoning = reasoning.rstrip("\n")
            elif not last:
                begun = next(n for n in range(len(THINKING_ENDS), -1, -1) if reasoning.endswith(THINKING_ENDS[:n]))
                safe = len(reasoning[: len(reasoning) - begun].rstrip("\n"))
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if not self._answering:
            text = text.lstrip("\n")
            self._answering = bool(text)
        return reasoning, text
