from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.cluster import affinity
from deployments.cluster.affinity import Candidate, Piece, Sightings, choose, footprint
from tests.support.chats import SAME_SIZE_AS_A, A, B, png, user

IDLE = [Candidate(name, 0, 0) for name in "abc"]


def screenshots(conversation, turns):
    return [Piece(b"system", 100, False), *(Piece(f"{conversation} {n}".encode(), 1000, True) for n in range(turns))]


def seen_on(replica, pieces):
    sightings = Sightings()
    sightings.add(pieces, replica)
    return sightings


def test_what_counts_as_seen(engine):
    def seen(first, second):
        first, second = (footprint(engine.request(chat)) for chat in (first, second))
        return seen_on("a", first).tokens_seen(second)["a"]

    chat = user(A, "x" * 200, B)
    request = engine.request(chat)
    a, b = request.spans
    assert seen(chat, chat) == len(request.token_ids)
    assert seen(chat, [*chat, {"role": "assistant", "content": "Yes."}, *user(png(56, 56))]) == b.end
    # Text after other pixels has other keys and values, but an image's features do not depend on its place.
    assert seen(chat, user(SAME_SIZE_AS_A, "x" * 200, B)) == a.start + b.image.num_tokens


@pytest.mark.parametrize("by_hash", [False, True])
@pytest.mark.parametrize(
    ("requests", "backlog", "others", "stays"),
    [(0, 0, 0, True), (2, 1, 0, True), (3, 0, 0, False), (1, 2, 0, False), (60, 0, 40, True), (70, 0, 40, False)],
)
def test_a_conversation_stays_unless_its_replica_is_much_busier(requests, backlog, others, stays, by_hash):
    candidates = [Candidate("a", others, 0), Candidate("b", requests, backlog), Candidate("c", others, 0)]
    assert (choose(candidates, screenshots(1, 3), seen_on("b", screenshots(1, 2)), by_hash) == "b") == stays


def test_a_shared_system_prompt_does_not_pull_new_conversations():
    candidates = [Candidate("a", 1, 0), Candidate("b", 0, 0)]
    assert choose(candidates, screenshots(2, 1), seen_on("a", screenshots(1, 1)), by_hash=False) == "b"


def test_ingresses_that_share_no_memory_agree_and_still_spread():
    homes = [{choose(IDLE, screenshots(c, turns), Sightings(), True) for turns in (1, 2, 5)} for c in range(300)]
    assert all(len(home) == 1 for home in homes)
    assert min(Counter(min(home) for home in homes)[name] for name in "abc") > 70


@given(st.lists(st.integers(0, 3), max_size=200), st.booleans())
def test_no_traffic_piles_up_on_one_replica(conversations, by_hash):
    sightings, open_requests = Sightings(), dict.fromkeys("abcd", 0)
    for conversation in conversations:
        pieces = screenshots(conversation, 2)
        chosen = choose([Candidate(name, n, 0) for name, n in open_requests.items()], pieces, sightings, by_hash)
        sightings.add(pieces, chosen)
        open_requests[chosen] += 1
        assert max(open_requests.values()) <= 1.5 * min(open_requests.values()) + 3


def test_the_least_recent_pieces_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_PIECES", 3)
    sightings = Sightings()
    for conversation in (1, 2, 1, 3):
        sightings.add(screenshots(conversation, 1), "a")
    assert [sightings.tokens_seen(screenshots(c, 1))["a"] for c in (1, 2, 3)] == [1100, 100, 1100]
