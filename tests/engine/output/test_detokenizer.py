from hypothesis import given
from hypothesis import strategies as st

from engine.output.detokenizer import Detokenizer


def stream(engine, token_ids, stop=()):
    text, pieces = Detokenizer(engine.tokenizer, tuple(stop)), []
    for token_id in token_ids:
        pieces.append(text.push(token_id))
        if text.stopped:
            break
    return [*pieces, text.flush()]


@given(st.lists(st.integers(0, 275), max_size=30))
def test_any_tokens_decode_as_in_transformers(engine, reference, token_ids):
    assert "".join(stream(engine, token_ids)) == reference.tokenizer.decode(token_ids, skip_special_tokens=True)


def test_a_character_is_never_split(engine):
    assert stream(engine, engine.tokenizer.encode("a東🙂")) == ["a", "", "", "東", "", "", "", "🙂", ""]


@given(text=st.text("ab東", max_size=20), stop=st.lists(st.text("ab東", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(engine, text, stop):
    prefixes = (text[:end] for end in range(len(text) + 1))
    written = next((prefix for prefix in prefixes if any(s in prefix for s in stop)), text)
    expected = written[: min((written.find(s) for s in stop if s in written), default=None)]
    assert "".join(stream(engine, engine.tokenizer.encode(text), stop)) == expected


def test_only_a_possible_stop_is_held_back(engine):
    assert stream(engine, engine.tokenizer.encode("xabyab"), ["abc"]) == ["x", "", "", "aby", "", "", "ab"]


def test_a_special_token_can_be_a_stop(engine):
    assert "".join(stream(engine, engine.tokenizer.encode("a<<|box_end|>b"), ["<|box_end|>"])) == "a<"
