"""Adapters made, saved and merged by PEFT, and a client that loads them into a server."""

import json
import warnings

import httpx
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from deployments.cli.verify.reference import GREEDY, Reference
from tests.support.agreement import TOLERANCE
from tests.support.chats import CHATS, as_openai

KEY = "a-key"


def write_adapter(base, out, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # about tied embeddings
        config = LoraConfig(**{"init_lora_weights": False} | options)  # both factors are random
        get_peft_model(Reference(base).model, config).save_pretrained(out)
    return out


def merged(base, adapter):
    reference = Reference(base)
    reference.model = PeftModel.from_pretrained(reference.model, adapter).merge_and_unload()
    return reference


class AdapterClient(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=300)

    def load(self, name, path, **fields):
        return self.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **fields})

    def unload(self, name):
        return self.post("/v1/unload_lora_adapter", json={"lora_name": name})

    def ask(self, model, **fields):
        body = {"model": model, "messages": as_openai(CHATS["text"]), "max_tokens": 4}
        return self.post("/v1/chat/completions", json=body | fields)

    def streamed_text(self, model, body, midway):
        """Calls `midway` after a few tokens."""
        with self.stream("POST", "/v1/chat/completions", json=body | {"model": model, "stream": True}) as reply:
            text, events = "", (line for line in reply.iter_lines() if line.startswith("data: {"))
            for index, line in enumerate(events):
                text += json.loads(line.removeprefix("data: "))["choices"][0]["delta"].get("content") or ""
                if index == 5:
                    midway()
        return text

    def assert_agrees(self, model, chat, reference):
        """A greedy answer has the reference's log-probabilities. Returns the reply."""
        reply = self.ask(model, messages=as_openai(chat), temperature=0, logprobs=True).raise_for_status().json()
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
        logits = reference.model.generate(**reference.inputs(chat), **GREEDY, **options).logits
        for entry, row in zip(reply["choices"][0]["logprobs"]["content"], logits, strict=True):
            assert abs(entry["logprob"] - row[0].log_softmax(-1).max()) < TOLERANCE
        return reply
