import numpy as np
import pytest

from engine.errors import RequestError
from engine.inputs.images import ImageFile
from engine.local import Options
from tests.support.chats import CHATS, A, mixed_chats, png, user


@pytest.mark.parametrize("chat", [*CHATS.values(), *mixed_chats(8)])
def test_tokens_and_positions_are_those_of_transformers(engine, reference, chat):
    request, inputs = engine.request(chat), reference.inputs(chat)
    positions, _ = reference.model.model.get_rope_index(**inputs)
    assert request.token_ids.tolist() == inputs["input_ids"][0].tolist()
    assert np.array_equal(request.positions, positions[:, 0].T)


@pytest.mark.parametrize("marker", ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
@pytest.mark.parametrize("cut", [0, 1, 6])
def test_a_typed_marker_stays_text(engine, reference, marker, cut):
    request = engine.request(user(marker[:cut], marker[cut:], A))
    [span] = request.spans
    as_text = reference.tokenizer.encode(marker, split_special_tokens=True)
    assert len(as_text) > 1
    assert request.token_ids[span.start - 1 - len(as_text) : span.start - 1].tolist() == as_text
    assert (request.token_ids == engine.spec.image_token_id).sum() == span.image.num_tokens


def test_limits_are_named_and_checked_before_decoding(make_engine, monkeypatch):
    engine = make_engine(max_input_tokens=100, max_total_tokens=120)
    monkeypatch.delattr(ImageFile, "decode")
    with pytest.raises(RequestError, match=r"has 159 tokens.*100 \(--max-input-tokens"):
        engine.request(user(png(280, 280)))
    with pytest.raises(RequestError, match=r"make 121.*120 \(--max-total-tokens"):
        engine.request(user("abc"), Options(max_tokens=61))
    assert engine.request(user("abc")).sampling.max_tokens == 60


def test_megabytes_of_text_are_refused_without_tokenizing_them(engine, monkeypatch):
    seen, encode = [], engine.tokenizer.encode
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    with pytest.raises(RequestError, match="--max-input-tokens"):
        engine.request(user("word " * 4_000_000))
    assert sum(seen) < 200_000


def test_half_a_surrogate_pair(engine):
    with pytest.raises(RequestError, match="surrogate"):
        engine.request(user("cut \ud83d"))
