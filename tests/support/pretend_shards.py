"""Shards without a model, which check every plan that a scheduler gives them."""

import pickle

import numpy as np

from engine.prompt.positions import mrope_positions
from engine.types import Image, Request, Sampling, Span, StepResult

END = 9


class NoText:
    stopped = False

    def push(self, token_id):
        return ""

    def flush(self):
        return ""


def make_request(name, parts, max_tokens, answered=0, alone=False, ends_at=-1, priority=0):
    """An int is that many text tokens, and a list is those tokens. A tuple is an image: its grid, and any label."""
    spans, ids = [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(Span(len(ids), Image(str(part), None, part[:2])))
            ids += [99] * spans[-1].image.num_tokens
        else:
            ids += part if isinstance(part, list) else range(100 + len(ids), 100 + len(ids) + part)
    sampling = Sampling(max_tokens, seed=ends_at, stop_token_ids=frozenset([END]))
    output_ids = tuple(answer(sampling)[:-1][:answered])
    positions = mrope_positions(len(ids), spans, [0] * len(spans))
    return Request(
        name, np.array(ids, np.int32), positions, tuple(spans), sampling, output_ids, alone, priority=priority
    )


def answer(sampling):
    """It repeats itself, but not always, so that some drafts are right. The seed says where it ends."""
    tokens = [5 if n % 8 == 7 else n % 3 for n in range(sampling.max_tokens)]
    return [*tokens[: sampling.seed], END] if 0 <= sampling.seed < len(tokens) else tokens


class _Running:
    def __init__(self, request, generated):
        self.request, self.generated, self.pages = request, generated, []
        self.answer = answer(request.sampling)
        images = {start + row: (image.key, row) for start, image in request.spans for row in range(image.num_tokens)}
        after = int(request.positions.max()) + 1
        positions = request.positions.tolist() + [[after + n] * 3 for n in range(len(self.answer))]
        self.expected = [0]
        for index, (token_id, position) in enumerate(zip([*request.token_ids, *self.answer], positions, strict=True)):
            self.expected.append(hash((self.expected[-1], token_id, *position, images.get(index))))


class PretendShards:
    """Each KV slot holds a hash of its token and of the slot before, so it is right only if its whole prefix is."""

    def __init__(self, limits):
        self.limits, self.requests = limits, {}
        self.slots, self.features, self.running = {}, {}, {}

    def step(self, plan):
        plan = pickle.loads(pickle.dumps(plan))
        self.running = {
            number: state for number, state in self.running.items() if state.request.id not in plan.released
        }
        for new in plan.admitted:
            assert new.request_index not in self.running
            assert 0 <= new.request_index < self.limits.max_batch_size
            self.running[new.request_index] = _Running(self.requests[new.request_id], len(new.output_ids))
        for number, first, pages in plan.new_pages:
            assert first == len(self.running[number].pages)  # none is sent twice
            self.running[number].pages += pages
        self._update_features(plan)
        assert sum(length for _, _, length, _ in plan.chunks if length > 1) <= self.limits.max_batch_prefill_tokens

        chunks, ended, token_ids = [], {}, plan.token_ids.tolist()
        images = {p.row + i: (p.key, p.image_row + i) for p in plan.placements for i in range(p.length)}
        row = 0
        for number, start, length, samples in plan.chunks.tolist():
            state, rows, row = self.running[number], range(row, row + length), row + length
            if state.request.alone and state.generated == len(state.request.output_ids):
                assert set(plan.chunks[:, 0]) == {number}
            if rows[0] < plan.num_pending:
                assert length == 1
                assert state.request.id in self.last_result.token_ids
                token_ids[rows[0]] = state.answer[state.generated - 1]
                if token_ids[rows[0]] == END:  # a GPU computes it even so, and samples something
                    self.slots[self._slot(state, start)], ended[state.request.id] = None, [0]
                    continue
            for index, r in enumerate(rows, start):
                before = self.slots[self._slot(state, index - 1)] if index else 0
                self.slots[self._slot(state, index)] = hash((before, token_ids[r], *plan.positions[r], images.get(r)))
            chunks.append((state, start + length, samples, token_ids[rows[-1]]))
        assert row == len(token_ids)
        self.last_result = self._sample(chunks)
        self.last_result.token_ids.update(ended)
        return self.last_result

    def _sample(self, chunks):
        result, rejected = StepResult({}, {}, {}), set()
        for state, end, samples, last_token_id in chunks:
            name = state.request.id
            if name in rejected or result.token_ids.get(name, [last_token_id])[-1] != last_token_id:
                rejected.add(name)
                continue
            assert [self.slots[self._slot(state, i)] for i in range(end)] == state.expected[1 : end + 1]
            assert samples == (end == len(state.request.token_ids) + state.generated)
            if samples:
                result.token_ids.setdefault(name, []).append(state.answer[state.generated])
                state.generated += 1
                if state.generated == len(state.answer):
                    rejected.add(name)
        return result

    def _update_features(self, plan):
        for key in plan.free_images:
            del self.features[key]
        for image in plan.encode_images:
            assert image.key not in self.features
            self.features[image.key] = image.num_tokens
        budget, capacity = self.limits.max_batch_prefill_tokens, self.limits.max_cached_image_tokens
        encoded, read = sum(image.num_tokens for image in plan.encode_images), {p.key for p in plan.placements}
        assert len(plan.encode_images) == 1 or encoded <= budget
        assert {image.key for image in plan.encode_images} <= read <= set(self.features)
        assert sum(tokens for key, tokens in self.features.items() if key not in read) <= capacity
        assert sum(self.features.values()) - encoded <= capacity + max([budget, *self.features.values()])

    def _slot(self, state, index):
        page, offset = divmod(index, self.limits.page_size)
        return state.pages[page], offset
