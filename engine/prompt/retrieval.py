"""The prompts that retrieval models were trained with. They come from each model's own code, not from its template."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from engine.checkpoint.spec import Pooling
from engine.media.source import MediaSource
from engine.prompt.chat import Chat, Message, Part

_EMBED = "Represent the user's input."
_RERANK = "Given a search query, retrieve relevant candidates that answer the query."
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_TURN_ENDS = "<|im_end|>"
_VIDEO_FPS, _VIDEO_FRAMES = 1.0, 64


def embedding_chat(parts: Sequence[Part], instruction: str | None = None) -> Chat:
    """Qwen3-VL-Embedding's prompt. The instruction says what the vector is for."""
    instruction = (instruction or "").strip() or _EMBED
    punctuated = unicodedata.category(instruction[-1]).startswith("P")
    return _one_turn(instruction if punctuated else f"{instruction}.", [], _arranged(parts))


def rerank_chat(query: Sequence[Part], document: Sequence[Part], instruction: str | None = None) -> Chat:
    """Qwen3-VL-Reranker's prompt."""
    opening = f"<Instruct>: {instruction or _RERANK}<Query>:"
    return _one_turn(_JUDGE, [opening, *_arranged(query), "\n<Document>:"], _arranged(document))


def late_interaction_chat(pooling: Pooling, parts: Sequence[Part], query: bool = True) -> Chat:
    """ColQwen2's prompt. Whatever has an image is a page, and text beside the image replaces its usual description."""
    media, text = [p for p in parts if not isinstance(p, str)], "".join(p for p in parts if isinstance(p, str))
    if not media:
        before, after = pooling.around_query if query else ("", "")
        return as_written([text], after, [before])
    before, after = pooling.around_page
    description, turn_ends, rest = after.partition(_TURN_ENDS)
    return as_written([*media, text or description], turn_ends + rest, [before])


def as_written(parts: Sequence[Part], ending: str = "", opening: Sequence[Part] = ()) -> Chat:
    """A prompt without a template. Truncation keeps its `opening` and `ending`, and shortens the `parts` between."""
    texts = [part for part in parts if isinstance(part, str)]
    length = sum(map(len, texts)) if len(texts) == len(parts) else 0  # images and videos are always left
    message = Message("user", [*opening, *parts, ending])
    return Chat([message], form="raw", kept_ending=ending, input_length=length, add_special_tokens=True)


def _one_turn(system: str, before: Sequence[Part], parts: Sequence[Part]) -> Chat:
    opening = f"<|im_start|>system\n{system}{_TURN_ENDS}\n<|im_start|>user\n"
    return as_written(parts, f"{_TURN_ENDS}\n<|im_start|>assistant\n", [opening, *before])


def _arranged(parts: Sequence[Part]) -> list[Part]:
    """Videos, then images, then text, or NULL if there is nothing."""

    def place(part: Part) -> int:
        return 2 if isinstance(part, str) else int(isinstance(part, bytes) or getattr(part, "kind", "") == "image")

    return sorted((_at_the_trained_rate(part) for part in parts if part != ""), key=place) or ["NULL"]


def _at_the_trained_rate(part: Part) -> Part:
    if not isinstance(part, MediaSource) or part.kind != "video" or (timing := part.timing).nframes:
        return part
    most = timing.max_frames or max(_VIDEO_FRAMES, timing.min_frames or 0)
    return replace(part, timing=replace(timing, fps=timing.fps or _VIDEO_FPS, max_frames=most))
