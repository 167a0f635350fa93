import weakref

import pytest

from engine.errors import RequestError
from engine.local import Options
from tests.support.agreement import assert_nothing_is_held, kv_pages
from tests.support.chats import noise, user


def test_a_part_of_another_type_is_named(engine):
    with pytest.raises(RequestError, match="text, or an image file's bytes"):
        engine.request(user(noise(56, 56)))


def test_closing_frees_the_cache(make_engine):
    engine = make_engine(cuda_graphs=(1,))
    cache = weakref.ref(kv_pages(engine)[0])
    engine.close()
    assert cache() is None


def test_a_request_listed_twice(engine):
    with pytest.raises(RequestError, match="twice"):
        engine.generate([engine.request(user("Hi"))] * 2)


def test_the_engine_is_usable_after_an_interrupt(make_engine, monkeypatch):
    engine = make_engine()
    step = engine.step

    def interrupted(plan_ahead):
        step(plan_ahead)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(engine, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.chat(user("Hi"))
    assert len(engine.chat(user("Hi"), Options(max_tokens=2)).token_ids) == 2
    assert_nothing_is_held(engine)
