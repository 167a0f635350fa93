"""Retrieval checkpoints made from the stand-ins, and their right answers from transformers."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, ColQwen2Config, ColQwen2ForRetrieval

from deployments.cli.verify.reference import Reference
from tests.support.checkpoints import rewritten, tensors_of

JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
SEARCH = "Given a search query, retrieve relevant candidates that answer the query."
PAGE = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Describe the image.<|im_end|><|endoftext|>"
QWEN_PIXELS = {"min_pixels": 4 * 32 * 32, "max_pixels": 1800 * 32 * 32}


def write_embedder(source, out):
    """Like Qwen3-VL-Embedding-8B, it is untied and yet has no output head. Its tokenizer closes each text."""
    config = json.loads((source / "config.json").read_text())
    text = config["text_config"] | {"tie_word_embeddings": False}
    rewritten(source, out, text_config=text, tie_word_embeddings=False)
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    closing = [("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=closing)
    tokenizer.save(str(out / "tokenizer.json"))
    return out


def write_reranker(source, out):
    """Two rare bytes of the stand-in's vocabulary become the words that a reranker scores."""
    rewritten(source, out)
    tokenizer = json.loads((out / "tokenizer.json").read_text())
    for word, byte in (("yes", "þ"), ("no", "ÿ")):
        tokenizer["model"]["vocab"][word] = tokenizer["model"]["vocab"].pop(byte)
    (out / "tokenizer.json").write_text(json.dumps(tokenizer))
    return out


def write_colqwen(source, out):
    """Returns the model as transformers saves it, and the same weights in colpali-engine's layout."""
    torch.manual_seed(0)
    model = ColQwen2ForRetrieval(ColQwen2Config(vlm_config=AutoConfig.from_pretrained(source), embedding_dim=128))
    model.vlm.load_state_dict(Reference(source).model.model.state_dict())
    projection = {"weight": torch.randn(model.embedding_proj_layer.weight.shape) / 14, "bias": torch.randn(128) / 3}
    model.embedding_proj_layer.load_state_dict(projection)
    model.float().save_pretrained(rewritten(source, out / "transformers", {}))
    other = rewritten(source, out / "colpali", {}, architectures=["ColQwen2"])
    projection = {f"custom_text_proj.{name}": tensor for name, tensor in projection.items()}
    save_file(tensors_of(source) | projection, other / "model.safetensors")
    return out / "transformers", other


@torch.inference_mode()
def hidden_states(reference, chat, closing=None):
    """The final hidden states of a chat's tokens, and of the token `closing` after them."""
    inputs = reference.inputs(chat)
    if closing:
        last = {"input_ids": reference.tokenizer.convert_tokens_to_ids(closing), "attention_mask": 1}
        for name, value in (last | {"mm_token_type_ids": 0}).items():
            inputs[name] = F.pad(inputs[name], (0, 1), value=value)
    reference.model.model.rope_deltas = None
    return reference.model.model(**inputs).last_hidden_state[0]


def embedding(reference, parts, instruction="Represent the user's input.", dimensions=None):
    chat = [{"role": "system", "content": instruction}, {"role": "user", "content": parts}]
    return F.normalize(hidden_states(reference, chat, "<|endoftext|>")[-1, :dimensions], dim=0)


@torch.inference_mode()
def relevance(reference, query, document, instruction=SEARCH):
    parts = [f"<Instruct>: {instruction}", "<Query>:", *query, "\n<Document>:", *document]
    hidden = hidden_states(reference, [{"role": "system", "content": JUDGE}, {"role": "user", "content": parts}])
    yes, no = reference.model.lm_head(hidden[-1])[reference.tokenizer.convert_tokens_to_ids(["yes", "no"])]
    return float((yes - no).sigmoid())


def colqwen_inputs(reference, text, picture=None):
    """As ColQwen2's processor makes them. That class cannot be built without torchvision."""
    inputs = dict(reference.images(images=[picture], return_tensors="pt")) if picture else {}
    text = text.replace("<|image_pad|>", "<|image_pad|>" * (len(inputs.get("pixel_values", ())) // 4))
    return inputs | dict(reference.tokenizer(text, return_tensors="pt"))
