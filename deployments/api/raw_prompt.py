"""A prompt in TGI's notation: text that gets no chat template, with each image as `![](url)`."""

from collections.abc import Mapping

from deployments.api.openai.fields.content import ImagePart, Placed, Prompt, Turn
from engine.errors import RequestError

_OPENING = "![]("


def raw_prompts(texts: Mapping[str, str], max_images: int, truncate: int | None = None) -> list[Prompt]:
    """`texts` maps each place in the body to its text. They share the limit on images."""
    prompts, images = [], 0
    for where, text in texts.items():
        parts: list[str | Placed] = []
        done = 0
        # Not a regular expression, which would scan to the end again from each opening that is never closed.
        while (start := text.find(_OPENING, done)) >= 0 and (end := text.find(")", start)) >= 0:
            if (images := images + 1) > max_images:
                raise RequestError(f"The request has more images than the limit of {max_images} (--max-images).", where)
            image = ImagePart.model_validate({"type": "image_url", "image_url": text[start + len(_OPENING) : end]})
            parts += [text[done:start], Placed(image, f"{where} (character {start})")]
            done = end + 1
        parts.append(text[done:])
        prompts.append(Prompt([Turn("user", [part for part in parts if part])], form="raw", truncate=truncate))
    return prompts
