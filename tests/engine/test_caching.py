"""What the caches save never changes an answer."""

import pytest

from deployments.cli.verify.reference import Reference
from engine.local import Completion, Options
from tests.support.agreement import TOLERANCE, assert_agrees, assert_nothing_is_held, gaps, greedy
from tests.support.chats import CHATS, SAME_SIZE_AS_A, A, B, noise, png, saved, user

LONG = "Tell me all that there is to know about this picture."


@pytest.fixture(scope="module", params=[1, 2, 3])
def cached(request, make_engine):
    return make_engine(num_shard=request.param, max_batch_prefill_tokens=50, cuda_graphs=(2,))


def ask(engine, chat, reference):
    """Returns the prompt tokens that were cached, and how many images were encoded."""
    before, completion = engine.scheduler.counts.image_misses, engine.chat(chat, greedy(2))
    assert_agrees(completion, chat, reference)
    assert_nothing_is_held(engine)
    return completion.cached_tokens, engine.scheduler.counts.image_misses - before


def test_images_are_neither_mixed_up_nor_encoded_twice(cached, reference):
    chats = [user(A), user(A, A), user(A, B), user(A, B, A), user(SAME_SIZE_AS_A), user("Now", B, A)]
    found, encoded = zip(*(ask(cached, chat, reference) for chat in chats), strict=True)
    assert encoded == (1, 0, 1, 0, 1, 0)
    start, image = cached.request(user(A)).spans[0]
    assert found[4] <= start < start + image.num_tokens - 16 < found[1] < found[3]


def test_a_hit_that_ends_inside_an_image(cached, reference):
    chat = user(png(280, 280, seed=7), LONG)
    request = cached.request(chat, greedy())
    cached.add(request)
    cached.step()
    cached.step()
    cached.scheduler.cancel(request.id)
    found, encoded = ask(cached, chat, reference)
    assert request.spans[0].start < found < request.spans[0].end
    assert encoded == 0


def test_without_the_image_cache_only_an_image_that_the_prefix_cuts_is_encoded_again(make_engine, reference):
    engine = make_engine(max_cached_image_tokens=0)
    whole, cut = user(A, LONG), user(png(280, 280))
    assert [ask(engine, chat, reference)[1] for chat in (whole, whole)] == [1, 0]
    request = engine.request(cut)
    while request.spans[0].end % 16 != 8:
        cut[0]["content"].insert(0, "x")
        request = engine.request(cut)
    ask(engine, cut, reference)
    cut[0]["content"].append("?")
    assert ask(engine, cut, reference) == (request.spans[0].end - 8, 1)


def test_without_the_prefix_cache(make_engine, reference):
    engine = make_engine(prefix_caching=False)
    assert [ask(engine, user(A, LONG), reference) for _ in range(2)] == [(0, 1), (0, 0)]


def test_the_same_pixels_in_another_shape(engine, reference):
    flat = noise(1, 1).resize
    wide, tall = (user(saved(flat(size)), LONG) for size in [(224, 112), (112, 224)])
    ask(engine, wide, reference)
    found, encoded = ask(engine, tall, reference)
    assert (found <= engine.request(tall).spans[0].start, encoded) == (True, 1)


def test_the_same_file_under_other_pixel_limits(engine, make_engine, tiny, reference):
    chat, limits = user(png(200, 200, seed=8), LONG), {"min_pixels": 3136, "max_pixels": 20_000}
    ask(engine, chat, reference)
    [smaller] = engine.generate([make_engine(**limits).request(chat, greedy(2))])
    assert_agrees(smaller, chat, Reference(tiny, **limits))


def test_a_video_that_begins_like_another(engine, reference):
    frames = [png(112, 112, seed) for seed in range(20, 26)]
    ask(engine, user(frames[:4], LONG), reference)
    assert ask(engine, user([*frames[:2], *frames[4:]], LONG), reference)[1] == 1


def test_the_same_tokens_at_other_positions(engine, reference):
    chat = user("Other positions.", A, LONG)
    moved = engine.request(chat, greedy())
    start = moved.spans[0].start
    moved.positions[start : moved.spans[0].end, 0] += 1
    [wrong] = engine.generate([moved])
    assert max(gaps(wrong, reference.logprobs(chat, wrong.token_ids))) > 10 * TOLERANCE
    assert ask(engine, chat, reference)[0] <= start


def test_choices_share_the_pages_that_their_own_step_computes(cached, reference):
    chat = user("Choices.", B, LONG)
    completions = cached.generate([cached.request(chat, greedy(3)) for _ in range(3)])
    for completion in completions:
        assert_agrees(completion, chat, reference)
    assert completions[0].cached_tokens < completions[1].cached_tokens > completions[1].prompt_tokens - 17


def test_the_next_turn_finds_the_answer(engine, reference):
    chat = user("Turns.", A)
    first = engine.chat(chat, Options(max_tokens=40, logit_bias=dict.fromkeys(range(64, 90), 100)))
    chat += [{"role": "assistant", "content": first.text}, *user(B)]
    assert ask(engine, chat, reference)[0] == (first.prompt_tokens + 39) // 16 * 16


def test_a_step_that_is_interrupted_leaves_nothing_in_the_caches(make_engine, reference, monkeypatch):
    engine, chat = make_engine(), CHATS["several images"]
    request = engine.request(chat, greedy(2))

    def interrupt(plan):
        raise KeyboardInterrupt

    engine.add(request)
    with monkeypatch.context() as patched:
        patched.setattr(engine.ranks, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    outputs = [engine.step()[request.id] for _ in range(2)]
    assert_agrees(Completion(len(request.token_ids), outputs), chat, reference)
