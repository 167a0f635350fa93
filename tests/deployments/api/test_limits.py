"""The limits that belong to no one kind of input."""

import pytest

from tests.support.api import local_api
from tests.support.chats import as_openai, png, user
from tests.support.http import endless_stream, post


@pytest.mark.parametrize(("stop", "flag"), [(["x"] * 33, "--max-stop-sequences"), ("x" * 1025, "--max-stop-length")])
def test_stop_strings(api, stop, flag):
    response = post(api, stop=stop)
    assert response.status_code == 400
    assert flag in response.json()["error"]["message"]


def test_open_requests_share_a_budget_for_bodies_and_pixels(make_engine):
    enlarged = as_openai(user(png(8, 8)))  # a small body, and 56 x 56 x 3 = 9,408 bytes of pixels
    with local_api(make_engine(max_total_tokens=100_000), max_held_bytes=9000) as api:
        with endless_stream(api, messages=enlarged):  # alone, so it may pass the limit
            response = post(api, max_tokens=1)
            assert response.status_code == 429
            assert "--max-held-bytes" in response.json()["error"]["message"]
        api.assert_nothing_is_held()
        with endless_stream(api):
            assert post(api, max_tokens=1).status_code == 200
            assert post(api, max_tokens=1, user="x" * 9000).status_code == 429
        api.assert_nothing_is_held()
        api.service.settings = api.service.settings.model_copy(update={"max_held_bytes": 3 * 9408 + 5000})
        with endless_stream(api, messages=enlarged):
            assert [post(api, messages=enlarged, max_tokens=1, n=n).status_code for n in (3, 2)] == [429, 200]
