"""The HTTP client of `verify`, and a host for the picture that it sends by URL."""

import base64
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import httpx

from deployments.cli.verify.judge import ANSWER_TOKENS, TOP_LOGPROBS, ScoredAnswer
from engine.errors import RequestError
from engine.local import Messages
from engine.tokenizer import Tokenizer

NULLS: dict[str, Any] = dict.fromkeys(["temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty"])


class Client:
    def __init__(self, url: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._url = url
        # The API gives a token's bytes, not its id. Ids that only pad the vocabulary all have none.
        self._ids = {tokenizer.token_bytes(token_id): token_id for token_id in range(vocab_size)}
        self._padding = self._ids.pop(b"", None)

    def longest_request(self) -> int:
        return httpx.get(f"{self._url}/v1/models", trust_env=False).json()["data"][0]["max_model_len"]

    def ask(
        self, chats: list[Messages], image_url: str | None = None, tokens: int = ANSWER_TOKENS, **fields: Any
    ) -> list[ScoredAnswer]:
        """Sends all the chats at once.

        Each answer is one token longer than the last, so the batch shrinks through every size.
        """

        def one(index: int) -> ScoredAnswer:
            return self._stream(chats[index], image_url, {"max_tokens": tokens + index} | fields)

        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(one, range(len(chats))))

    def _stream(self, chat: Messages, image_url: str | None, fields: dict[str, Any]) -> ScoredAnswer:
        body = {
            "model": "tgi",
            "messages": [_message(message, image_url) for message in chat],
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROBS,
        } | fields
        response = httpx.post(f"{self._url}/v1/chat/completions", json=body, timeout=None, trust_env=False)
        if response.status_code != 200:
            message = response.json()["error"]["message"]
            # A message that names a flag is about a limit that the user set, which is no fault of the server.
            is_a_limit = "(--max-" in message or "(--language-model-only)" in message
            raise RequestError(message) if is_a_limit else RuntimeError(message)
        *chunks, last = (json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {"))
        if "error" in last:
            raise RuntimeError(last["error"]["message"])
        choices = [chunk["choices"][0] for chunk in chunks]
        if not all(isinstance(choice["delta"].get("content"), str) for choice in choices):
            raise RuntimeError("A chunk's delta.content was not a string.")

        token_ids, logprobs = [], []
        for entry in (entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]):
            known = [e for e in (entry, *entry["top_logprobs"]) if e["bytes"]]
            token_ids.append(self._ids[bytes(entry["bytes"])] if entry["bytes"] else self._padding or 0)
            logprobs.append({self._ids[bytes(e["bytes"])]: e["logprob"] for e in known})
            if not entry["bytes"]:
                break  # which token it was is unknown, so nothing after it can be compared
        return ScoredAnswer(chat, last["usage"]["prompt_tokens"], token_ids, logprobs)


def _message(message: Any, image_url: str | None) -> dict[str, Any]:
    def part(given: str | bytes) -> dict[str, Any]:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        url = image_url or "data:image/png;base64," + base64.b64encode(given).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    content = message["content"]
    return {"role": message["role"], "content": content if isinstance(content, str) else list(map(part, content))}


@contextmanager
def hosting(file: bytes) -> Iterator[str]:
    """Serve a file on loopback, at any path. Yields the host and port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{host.server_port}"
        finally:
            host.shutdown()
