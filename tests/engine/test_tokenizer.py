"""Text is split as transformers' AutoTokenizer splits it, whichever class the checkpoint names."""

import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from engine.tokenizer import Tokenizer

WORD = "สวัสดี"  # Thai writes these vowels as combining marks


@pytest.mark.parametrize(
    ("model_type", "named", "whole"),
    [
        ("qwen3_5", "Qwen2Tokenizer", True),
        ("qwen3_5_moe", "Qwen2TokenizerFast", True),
        ("qwen3_5", "TokenizersBackend", True),
        ("qwen3_vl", "Qwen2Tokenizer", False),
    ],
)
def test_combining_marks_stay_with_their_letters_from_qwen3_5_on(tmp_path, model_type, named, whole):
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([WORD], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named, "chat_template": "Hi"}))

    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode(WORD)
    assert ids == AutoTokenizer.from_pretrained(tmp_path).encode(WORD)
    assert (len(ids) == 1) == whole
    assert b"".join(map(tokenizer.token_bytes, ids)) == WORD.encode()  # which is what llguidance is given
