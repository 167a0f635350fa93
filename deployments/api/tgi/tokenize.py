"""Listing a prompt's tokens, which needs no model."""

import asyncio
import json
from collections.abc import Callable
from itertools import accumulate

from fastapi import Response

from deployments.api.tgi.replies import SimpleToken
from deployments.ingress.exchange import Exchange
from engine.prompt.chat import Chat


async def list_tokens(exchange: Exchange, chat: Chat, shape: Callable[[str, list[SimpleToken]], object]) -> Response:
    """`shape` makes the reply's JSON from the prompt's text and its tokens."""
    exchange.record.enter("prepare")
    text, ids, offsets = await exchange.tokenize(chat)

    def write() -> str:
        byte_at = [0, *accumulate(len(character.encode()) for character in text)]  # TGI counts bytes of UTF-8
        tokens = [
            SimpleToken(id=token_id, text=text[start:stop], start=byte_at[start], stop=byte_at[stop])
            for token_id, (start, stop) in zip(ids, offsets, strict=True)
        ]
        return json.dumps(shape(text, tokens))

    response = Response(await asyncio.to_thread(write), media_type="application/json")
    exchange.record.status, exchange.record.prompt_tokens = 200, len(ids)
    return response
