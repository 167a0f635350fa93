import numpy as np
import pytest

from engine.errors import RequestError
from engine.local import Options
from engine.media.images import ImageFile
from engine.prompt.builder import RequestBuilder
from engine.prompt.chat import Chat, Message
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


@pytest.fixture
def builder(engine):
    return RequestBuilder(engine.spec, engine.tokenizer)


@pytest.fixture
def image(spec):
    return ImageFile(png(56, 56), spec.vision, "here")  # of 4 tokens


IMAGE = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"


@pytest.mark.parametrize(("form", "flags"), [("closed", {}), ("continued", {"continue_final_message": True})])
def test_forms_are_those_of_transformers(engine, reference, builder, form, flags):
    chat = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, "}]
    prompt = builder.prompt(
        Chat([Message(m["role"], [m["content"]]) for m in chat], form=form), Options(), engine.limits
    )
    assert prompt.request.token_ids.tolist() == reference.tokenizer.apply_chat_template(chat, **flags)["input_ids"]


def test_a_continued_message_may_end_in_an_image(engine, reference, builder, image):
    prompt = builder.prompt(Chat([Message("assistant", ["See", image])], form="continued"), Options(), engine.limits)
    assert reference.tokenizer.decode(prompt.request.token_ids).endswith(f"assistant\nSee{IMAGE}")


@pytest.mark.parametrize(
    ("truncate", "kept"),
    [
        (None, f"12{IMAGE}34"),
        (99, f"12{IMAGE}34"),
        (9, f"2{IMAGE}34"),
        (8, f"{IMAGE}34"),
        *((n, "34") for n in range(2, 8)),
        (1, "4"),
    ],
)
def test_truncation_drops_an_image_whole(engine, reference, builder, image, truncate, kept):
    prompt = builder.prompt(
        Chat([Message("user", ["12", image, "34"])], form="raw", truncate=truncate), Options(), engine.limits
    )
    assert reference.tokenizer.decode(prompt.request.token_ids) == kept
    assert prompt.placeholders == ([(kept.index("<") + 1, (image, range(1)))] if IMAGE in kept else [])


def test_an_empty_prompt_is_refused(engine, builder, image):
    for parts in ([""], [image]):
        with pytest.raises(RequestError, match="empty"):
            builder.prompt(Chat([Message("user", parts)], form="raw", truncate=5), Options(), engine.limits)


def test_megabytes_are_truncated_without_tokenizing_them(engine, reference, builder, spec, image, monkeypatch):
    seen, encode = [], engine.tokenizer.encode
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    parts = [ImageFile(A, spec.vision, "first"), "1" * 4_000_000, image, "2"]
    prompt = builder.prompt(Chat([Message("user", parts)], form="raw", truncate=9), Options(), engine.limits)
    assert (reference.tokenizer.decode(prompt.request.token_ids), prompt.placeholders) == (
        f"11{IMAGE}2",
        [(3, (image, range(1)))],
    )
    assert sum(seen) < 200_000


def test_tokens_are_listed_with_their_places(builder, image):
    text, ids, offsets = builder.tokenize(Chat([Message("user", ["é<|image_pad|>", image, "1"])], form="raw"), limit=99)
    pieces = [text[start:stop] for start, stop in offsets]
    assert pieces[-7:] == ["<|vision_start|>", *["<|image_pad|>"] * 4, "<|vision_end|>", "1"]
    assert "".join(text[start:stop] for start, stop in dict.fromkeys(offsets[:-7])) == "é<|image_pad|>"
    assert ids.count(ids[-3]) == 4
