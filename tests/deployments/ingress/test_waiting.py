"""Requests that wait in an ingress: what they hold, and in which order they go on."""

import asyncio
import json
from contextlib import ExitStack, contextmanager

import pytest

from deployments.ingress.admission import Admission
from deployments.ingress.errors import ApiError, unavailable
from deployments.settings.definition import REQUEST_OVERHEAD_BYTES, Settings
from engine.media.images import ImageFile
from engine.types import Output
from tests.support.api import LocalModel, local_api
from tests.support.chats import as_openai, image_part, png, user
from tests.support.http import picture_host, wait_for
from tests.support.tgi import http

PLACES = 3


class Held(LocalModel):
    """Answers nothing until it is told how."""

    ending = None

    async def generate(self, request, stream, record):
        self.requests.append(request)
        yield []
        while not self.ending:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if isinstance(self.ending, Exception):
            raise self.ending
        yield [self.ending]


@pytest.fixture(autouse=True)
def few_places(monkeypatch):
    monkeypatch.setattr(Settings, "requests_per_replica", PLACES)


@contextmanager
def holding(engine, **settings):
    """Also gives a function that opens a stream, and returns its response once the headers have come."""
    with local_api(engine, Held(engine), **settings) as api:
        with ExitStack() as streams:

            def start(*parts, **fields):
                body = {"messages": as_openai(user(*parts or ["Hi"])), "stream": True} | fields
                return streams.enter_context(http.stream("POST", f"{api.url}/v1/chat/completions", json=body))

            yield api, start
        api.assert_nothing_is_held()


def last_event(response):
    return json.loads([line for line in response.iter_lines() if line.startswith("data: {")][-1][6:])


@pytest.mark.parametrize("running_parts", [(), (png(56, 56, 99),)], ids=["behind text", "behind pictures"])
def test_a_waiting_request_is_not_decoded_and_the_urgent_go_first(engine, monkeypatch, running_parts):
    decoded = []
    monkeypatch.setattr(ImageFile, "decode", lambda self, decode=ImageFile.decode: decoded.append(1) or decode(self))
    with holding(engine) as (api, start):
        streams = [start(*running_parts, seed=i) for i in range(PLACES)]
        streams += [start(png(56, 56, i), seed=i, priority=p) for i, p in enumerate([2, 0, -1, 0, 1], PLACES)]
        assert {stream.status_code for stream in streams} == {200}
        assert (len(decoded), api.service.admission.waiting) == (len(running_parts), 5)
        streams[4].close()  # one that leaves while it waits
        wait_for(lambda: api.service.admission.waiting == 4, 10, every=0.01)
        for count, running in enumerate([0, 1, 2, 5], PLACES + 1):
            streams[running].close()
            wait_for(lambda count=count: len(api.service.model.requests) == count, 10, every=0.01)
        assert [request.sampling.seed for request in api.service.model.requests] == [0, 1, 2, 5, 6, 7, 3]


def test_pictures_wait_for_room_for_their_pixels_and_text_passes_them(engine):
    with holding(engine, max_held_bytes=6_000_000) as (api, start):
        first, _ = (start(png(8, 8, seed), mm_processor_kwargs={"min_pixels": 400_000}) for seed in range(2))
        start("text")
        assert [len(request.spans) for request in api.service.model.requests] == [1, 0]
        first.close()
        wait_for(lambda: len(api.service.model.requests) == 3, 10, every=0.01)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"max_concurrent_requests": 8}, "--max-concurrent-requests"),
        ({"max_held_bytes": 13 * REQUEST_OVERHEAD_BYTES}, "--max-held-bytes"),
    ],
)
def test_one_request_too_many_gets_a_429(engine, settings, flag):
    with holding(engine, **settings) as (_, start):
        assert [start().status_code for _ in range(8)] == [200] * 8
        assert (refused := start()).status_code == 429
        assert flag in refused.read().decode()


def test_a_request_that_is_alone_may_pass_the_limit_on_memory(engine):
    with holding(engine, max_held_bytes=1000) as (_, start):
        assert [start(png(56, 56)).status_code for _ in range(2)] == [200, 429]


def test_a_file_that_proves_damaged_after_the_wait_ends_its_stream_with_the_cause(engine):
    with holding(engine) as (api, start):
        *_, damaged = (start(png(56, 56)[: None if i < PLACES else 2000]) for i in range(PLACES + 1))
        api.service.model.ending = Output(1, "a", None, (), "length")
        assert "is damaged" in last_event(damaged)["error"]["message"]


def test_those_that_wait_learn_at_once_that_the_model_is_gone(engine):
    with holding(engine) as (api, start):
        streams = [start() for _ in range(3 * PLACES)]
        api.service.model.ending = unavailable("No model replica was ready.")
        assert {last_event(stream)["error"]["code"] for stream in streams} == {"model_unavailable"}
        assert len(api.service.model.requests) == PLACES


def test_no_chunk_comes_before_the_first_token(engine):
    """Benchmark tools take the first chunk that has a choice for the first token."""
    with holding(engine) as (api, start):
        stream = start(n=2)
        api.service.model.ending = unavailable("It never came.")
        assert "choices" not in stream.read().decode()


def test_a_large_host_holds_more_unless_the_flag_is_given():
    def pages(host_memory, **settings):
        admission = Admission(Settings(**settings), host_memory)
        with pytest.raises(ApiError):  # noqa: PT012
            while True:
                admission.trade_bytes(0, 4 * 10**6)
        return admission.bytes_held // (4 * 10**6)

    assert pages(8 * 2**30) == pages(64 * 2**30, max_held_bytes=4 * 2**30) < 1600 < pages(64 * 2**30)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_a_download_counts_against_the_memory_while_it_arrives(engine, path):
    with picture_host({"/large": bytes(5_000_000)}) as (host, _):
        body = {"messages": [{"role": "user", "content": [image_part(f"http://{host}/large")]}]}
        with holding(engine, max_held_bytes=6_000_000, allowed_media_hosts=(host,)) as (api, start):
            assert http.post(api.url + path, json=body).status_code in (400, 422)  # alone, it is read: no picture
            start()
            refused = http.post(api.url + path, json=body)
    assert refused.status_code == 429
    assert "--max-held-bytes" in refused.text
