"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from engine.checkpoint.template import read_template
from engine.checkpoint.vocabulary import tokenizer_class
from engine.config import EngineConfig, json_object
from engine.errors import RequestError, SetupError

# These are text even where a fine-tune lists them as special tokens, or calls and reasoning could not be found.
_TEXT_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
# Byte-level BPE spells a printable byte as itself, and the others as the letters from U+0100 on.
_BYTE_OF_LETTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


class TemplateRefusal(RequestError):
    """The chat template raised an error, whose text is `reason`."""

    reason = ""


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self, folder: Path, template: str | None = None, template_defaults: Mapping[str, Any] | None = None
    ) -> None:
        """`template` replaces the checkpoint's. `template_defaults` are its variables, where a chat sets none."""
        # Imported here because it takes seconds, and many processes need only this module's types.
        import transformers

        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
            raise SetupError(f"{folder} has no tokenizer.json.")
        # AutoTokenizer imports torch, which would cost each ingress and scheduler seconds and 200 MB.
        kind = getattr(transformers, tokenizer_class(folder) or "AutoTokenizer")
        try:
            self._pretrained: Any = kind.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise SetupError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
        self.backend = self._pretrained.backend_tokenizer
        self.backend.no_truncation()  # fine-tunes are often saved with their training settings on
        self.backend.no_padding()
        self._bytes: dict[int, bytes] = {}  # of the tokens seen so far
        self._added = self.backend.get_added_tokens_decoder()
        self._folder, self._given_template, self.template_defaults = folder, template, template_defaults or {}

    @classmethod
    def from_config(cls, config: EngineConfig) -> "Tokenizer":
        defaults = json_object(config.default_chat_template_kwargs)
        return cls(config.checkpoint.metadata_folder(), config.chat_template, defaults)

    @cached_property
    def template(self) -> str:
        """It is read when first needed, since the shards use only the vocabulary and may not have been given one."""
        if not (template := self._given_template or read_template(self._folder)):
            raise SetupError(f"{self._folder} has no chat template. Give one as --chat-template.")
        return template

    @cached_property
    def default_system(self) -> str:
        """The system message that the template writes for a chat without one. Qwen3's writes none."""
        with suppress(RequestError):
            text = self.render([{"role": "user", "content": "Hi"}])
            if found := re.search(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", text, re.DOTALL):
                return found[1]
        return ""

    def render(
        self, messages: list[dict[str, Any]], open_answer: bool = True, continue_last: bool = False, **variables: Any
    ) -> str:
        try:
            return self._pretrained.apply_chat_template(
                messages,
                chat_template=self.template,
                add_generation_prompt=open_answer,
                continue_final_message=continue_last,
                tokenize=False,
                **variables,
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            if self._given_template and isinstance(error, jinja2.TemplateSyntaxError):
                raise SetupError(
                    f"--chat-template is not valid Jinja at line {error.lineno}: {error.message}"
                ) from None
            reason = "Its JSON nests too deeply." if isinstance(error, RecursionError) else f"{error!s:.300}"
            refusal = TemplateRefusal(f"The model's chat template refused the messages: {reason}", "messages")
            refusal.reason = reason
            raise refusal from None

    def encode(self, text: str) -> list[int]:
        # The batch form releases the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text when it is asked to add special tokens."""
        encoding = self.backend.encode("a", add_special_tokens=True)
        added = encoding.special_tokens_mask
        first, end = added.index(0), len(added) - added[::-1].index(0)
        return encoding.ids[:first], encoding.ids[end:]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Also each token's start and stop, in characters. Tokens that share a character each cover all of it."""
        [encoding] = self.backend.encode_batch([text], add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def is_special(self, token_id: int) -> bool:
        return (
            token_id in self._added
            and self._added[token_id].special
            and self._added[token_id].content not in _TEXT_TAGS
        )

    def token_bytes(self, token_id: int) -> bytes:
        """May be part of a character. Ids that only pad the model's vocabulary have no bytes."""
        if (data := self._bytes.get(token_id)) is None:
            added, spelling = self._added.get(token_id), self.backend.id_to_token(token_id) or ""
            data = added.content.encode() if added else spelling.translate(_BYTE_OF_LETTER).encode("latin-1")
            self._bytes[token_id] = data
        return data
