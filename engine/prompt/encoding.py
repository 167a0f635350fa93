"""From a prompt's text to its token ids, cut to the length that the caller asked for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.prompt.chat import Chat
from engine.prompt.render import CUT, Placeholder, timestamp
from engine.tokenizer import Tokenizer
from engine.types import IntArray, Limits

_COUNTING_SLICE = 2**16  # characters
_TAIL_MARGIN = 1024  # tokens after a cut in the text, which may differ from those of the whole text


class Tokenized(NamedTuple):
    text: str  # with one pad token for each image or video
    ids: list[int]  # with each pad token repeated to fill its span
    offsets: list[tuple[int, int]]  # each token's start and stop in `text`, in characters


class PromptEncoder:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        self._pad_ids = {"image": spec.image_token_id, "video": spec.video_token_id}
        self._end_id = tokenizer.backend.token_to_id("<|vision_end|>")

    def with_offsets(self, chat: Chat, text: str, media: list[Placeholder], limit: int) -> Tokenized:
        """The whole prompt, whatever the chat's `truncate`."""
        name = "the most that are listed"
        self._refuse_if_far_too_long(text, limit, name, RequestError)
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        done = 0
        for piece in text.split(CUT):
            piece_ids, piece_offsets = self._tokenizer.encode_with_offsets(piece)
            ids += piece_ids
            offsets += [(done + start, done + stop) for start, stop in piece_offsets]
            done += len(piece)
        if chat.add_special_tokens:
            before, after = self._tokenizer.added_around
            ids, offsets = before + ids + after, [(0, 0)] * len(before) + offsets + [(done, done)] * len(after)
        repeats = self._repeats(np.array(ids, np.int32), media)
        if repeats.sum() > limit:
            raise RequestError(_too_long(limit, name), "messages")
        rows = np.arange(len(ids)).repeat(repeats).tolist()
        return Tokenized(text.replace(CUT, ""), [ids[row] for row in rows], [offsets[row] for row in rows])

    def tokens(
        self, chat: Chat, text: str, media: list[Placeholder], limits: Limits
    ) -> tuple[IntArray, np.ndarray, list[Placeholder]]:
        """The prompt's tokens once it is truncated, how many each stands for, and the media that are left."""
        before, after = self._tokenizer.added_around if chat.add_special_tokens else ([], [])
        count = None if chat.truncate is None else chat.truncate - len(before) - len(after)
        if count is not None and chat.kept_ending is not None:
            ids = self._head(chat, text, media, count)
        elif chat.token_ids is not None:
            ids = self._checked(chat)[0 if count is None else max(0, len(chat.token_ids) - count) :]
        else:
            ids, left = self._tail(text, media, count, limits)
            if self._spec.pooling and len(left) < len(media):  # every page would get the same vector
                raise _cannot_truncate(chat)
            media = left
        ids = np.concatenate([before, ids, after]).astype(np.int32)
        return ids, self._repeats(ids, media), media

    def _tail(
        self, text: str, media: list[Placeholder], count: int | None, limits: Limits
    ) -> tuple[IntArray, list[Placeholder]]:
        """The last `count` tokens, or all. An image or video that would be cut is dropped."""
        if count is not None and count <= limits.max_input_tokens:
            ids, whole = self._encode_part(text, count, lambda size: text[-size:])
        else:
            self._refuse_if_far_too_long(text, limits.max_input_tokens, "--max-input-tokens", limits.overflow)
            ids, whole = self._encode(text), True
        if count is None:
            return ids, media
        pads = self.pads(ids)
        if not whole:
            media = media[max(0, len(media) - len(pads)) :]
        first = self._past_a_cut_video(ids, media, self._first_kept(ids, self._repeats(ids, media), count))
        return ids[first:], media[np.count_nonzero(pads < first) :]

    def _head(self, chat: Chat, text: str, media: list[Placeholder], count: int) -> IntArray:
        """The first tokens and then those of the chat's `kept_ending`, `count` in all. It must hold all the media."""
        body, ending = text.removesuffix(chat.kept_ending or ""), self._encode(chat.kept_ending or "")
        ids = (
            self._encode_part(body, count, lambda size: body[:size])[0]
            if chat.token_ids is None
            else self._checked(chat)
        )
        room = count - len(ending) - sum(each.num_tokens - 1 for each in media)
        kept = ids[: max(0, room)]
        cut, opening = len(kept) < len(ids), body[: -chat.input_length or None]
        input_lost = (
            cut and chat.input_length and len(self._encode_part(opening, count, lambda n: opening[:n])[0]) >= room
        )
        if room < 1 or input_lost or len(self.pads(kept[:-1])) < len(media):
            raise _cannot_truncate(chat)
        return np.concatenate([kept, ending])

    def _checked(self, chat: Chat) -> IntArray:
        token_ids, where, size = chat.token_ids or [], chat.messages[0].where, self._spec.text.vocab_size
        if (wrong := next((each for each in token_ids if not 0 <= each < size), None)) is not None:
            raise RequestError(f"{where} has the token id {wrong!s:.20}, but ids are from 0 to {size - 1}.", where)
        if len(self.pads(ids := np.array(token_ids, np.int32))):
            raise RequestError(f"{where} has the id of an image or video token, but ids cannot carry pictures.", where)
        return ids

    def _encode(self, text: str) -> IntArray:
        return np.array([token for piece in text.split(CUT) for token in self._tokenizer.encode(piece)], np.int32)

    def _encode_part(self, text: str, count: int, part: Callable[[int], str]) -> tuple[IntArray, bool]:
        """At least `count` tokens from one end, without tokenizing megabytes; and whether they are the whole text's."""
        size = 8 * max(0, count) + _COUNTING_SLICE
        while len(ids := self._encode(part(size))) < count + _TAIL_MARGIN and size < len(text):
            size *= 2
        return ids, size >= len(text)

    def _refuse_if_far_too_long(
        self, text: str, limit: int, name: str, error: Callable[[str, str], RequestError]
    ) -> None:
        """Counts slice by slice, so that megabytes of text are refused without tokenizing them all."""
        if len(text) <= 8 * limit + _COUNTING_SLICE:
            return
        text, count = text.replace(CUT, ""), 0
        for start in range(0, len(text), _COUNTING_SLICE):
            count += len(self._tokenizer.encode(text[start : start + _COUNTING_SLICE]))
            if count > 2 * limit:  # far more than cutting at the slices' ends can add
                raise error(_too_long(limit, name), "messages")

    def pads(self, ids: IntArray) -> np.ndarray:
        return np.flatnonzero(np.isin(ids, list(self._pad_ids.values())))

    def _repeats(self, ids: IntArray, media: list[Placeholder]) -> np.ndarray:
        """How many tokens each of `ids` stands for: the template writes one pad token for a whole image or video."""
        pads = self.pads(ids)
        if ids[pads].tolist() != [self._pad_ids[each.item.kind] for each in media]:
            raise RequestError(
                f"The messages hold {len(media)} image(s) or video(s), but the model's chat template placed "
                f"{len(pads)}, or not of the same kinds.",
                "messages",
            )
        repeats = np.ones(len(ids), dtype=int)
        repeats[pads] = [each.num_tokens for each in media]
        return repeats

    def _past_a_cut_video(self, ids: IntArray, placeholders: list[Placeholder], first: int) -> int:
        """A video with timestamps has many placeholders, and is still dropped whole."""
        pads = self.pads(ids)
        index = int(np.count_nonzero(pads < first))
        if (
            not self._spec.vision.timestamps
            or index == len(placeholders)
            or (video := placeholders[index].item).kind != "video"
        ):
            return first
        span, opening = (
            placeholders[index].spans.start,
            len(self._tokenizer.encode(timestamp(video.span_seconds[0]))) + 1,
        )
        whole = not span and (not first or first <= pads[index] - opening)
        return first if whole else int(pads[index + video.num_spans - span - 1]) + 2

    def _first_kept(self, ids: IntArray, repeats: np.ndarray, count: int) -> int:
        """An image or video that does not fit, with the tokens on either side of it, is dropped whole."""
        first = int(np.count_nonzero(repeats[::-1].cumsum()[::-1] > count))
        if first:
            for cut_off in (self._pad_ids.values(), [self._end_id]):
                if first < len(ids) and ids[first] in cut_off:
                    first += 1
        return first


def _too_long(limit: int, name: str) -> str:
    return f"The prompt has more than {limit} tokens ({name})."


def _cannot_truncate(chat: Chat) -> RequestError:
    return RequestError(
        f"The prompt cannot be truncated to {chat.truncate} tokens, "
        "since its images, videos and closing tokens are never cut, and some of its input must be left.",
        "truncate_prompt_tokens",
    )
