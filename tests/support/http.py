"""Talking to a server, and hosting pictures for it on loopback."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai

from deployments.cli.verify.reference import GREEDY
from tests.support.agreement import TOLERANCE
from tests.support.chats import CHATS, as_openai


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=300)


def post(server, **body):
    body.setdefault("messages", [{"role": "user", "content": "Hi"}])
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=300)


def endless_stream(server, **fields):
    """Returns once the request is admitted."""
    messages = [{"role": "user", "content": "Hi"}]
    extra = {"ignore_eos": True} | fields
    return client_of(server).chat.completions.create(model="m", messages=messages, stream=True, extra_body=extra)


def sampled(seed, max_tokens):
    """A request whose every token depends on the image, the seed and all the tokens before it."""
    rules = {"temperature": 1.2, "seed": seed, "frequency_penalty": 0.3, "ignore_eos": True}
    return {"messages": as_openai(CHATS["one image"]), "max_tokens": max_tokens, **rules}


def whole_text(server, body):
    return post(server, **body).raise_for_status().json()["choices"][0]["message"]["content"]


def streamed_text(server, body, midway=lambda: None):
    """Calls `midway` after a few tokens."""
    text = ""
    with client_of(server).chat.completions.create(model="m", messages=[], stream=True, extra_body=body) as stream:
        for index, chunk in enumerate(stream):
            text += chunk.choices[0].delta.content
            if index == 5:
                midway()
    assert chunk.choices[0].finish_reason
    return text


def assert_served_answer_agrees(server, chat, reference, max_tokens=6):
    reply = client_of(server).chat.completions.create(
        model="m", messages=as_openai(chat), max_tokens=max_tokens, temperature=0, logprobs=True
    )
    # One pass gives both the tokens and their logits, so a long prompt is read only once.
    inputs, options = reference.inputs(chat), {"output_logits": True, "return_dict_in_generate": True}
    generated = reference.model.generate(**inputs, **GREEDY, **options, max_new_tokens=max_tokens)
    prompt_tokens = inputs["input_ids"].shape[1]
    ids = generated.sequences[0, prompt_tokens:].tolist()
    expected = [logits[0].log_softmax(-1) for logits in generated.logits]
    assert reply.usage.prompt_tokens == prompt_tokens
    assert reply.choices[0].message.content == reference.tokenizer.decode(ids, skip_special_tokens=True)
    for entry, token_id, row in zip(reply.choices[0].logprobs.content, ids, expected, strict=True):
        assert abs(entry.logprob - row[token_id]) < TOLERANCE


def wait_for(condition, seconds=120, every=0.2):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(every)


@contextmanager
def picture_host(files):
    """Yields its "host:port" and the list of paths asked for. A string in `files` is a redirect."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            content = files.get(self.path) if self.headers["User-Agent"] else None
            self.send_response(404 if content is None else 302 if isinstance(content, str) else 200)
            self.send_header(*(("Location", content) if isinstance(content, str) else ("Content-Type", "text/plain")))
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else b"")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{host.server_port}", asked
        host.shutdown()
