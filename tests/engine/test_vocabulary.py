"""The vocabulary that is kept on disk answers as transformers' tokenizer does."""

import json
import shutil

import pytest

from engine import vocabulary
from engine.vocabulary import Vocabulary


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))


def test_a_second_load_needs_no_tokenizer(folder, reference, monkeypatch):
    first = Vocabulary.load(folder)
    monkeypatch.setattr(vocabulary, "Tokenizer", None)
    kept, theirs = Vocabulary.load(folder), reference.tokenizer
    ids = range(len(theirs) + 3)
    assert kept == first
    assert [kept.token_bytes(i).decode(errors="replace") for i in ids] == [theirs.decode([i]) for i in ids]
    assert {i for i in ids if kept.is_special(i)} == {i for i, t in theirs.added_tokens_decoder.items() if t.special}


def test_a_changed_tokenizer_is_read_again(folder, reference):
    Vocabulary.load(folder)
    config, new = json.loads((folder / "tokenizer_config.json").read_text()), len(reference.tokenizer)
    config["added_tokens_decoder"][str(new)] = {"content": "<new>", "special": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    changed = Vocabulary.load(folder)
    assert (changed.token_bytes(new), changed.is_special(new)) == (b"<new>", True)


def test_a_damaged_file_or_an_unusable_folder_is_survived(folder, tmp_path, monkeypatch):
    first = Vocabulary.load(folder)
    [kept] = (tmp_path / "cache/qwen2vl").iterdir()
    for damaged in (kept.read_bytes()[:-9], b"", b"\x01"):
        kept.write_bytes(damaged)
        assert Vocabulary.load(folder) == first
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))  # a file
    assert Vocabulary.load(folder) == first
