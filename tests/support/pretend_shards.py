"""Shards without a model, which check every plan that a scheduler gives them."""

import pickle
from dataclasses import replace

import numpy as np

from engine.prompt.positions import mrope_positions
from engine.types import CONTINUED, DISCARDED, FRESH, Image, Request, Sampling, Span, StepResult

END = 9


class NoText:
    stop_string = None

    def push(self, token_id):
        return ""

    def flush(self):
        return ""


def make_request(name, parts, max_tokens, answered=0, alone=False, ends_at=-1, priority=0):
    """An int is that many text tokens, and a list is those tokens. A tuple is an image: its grid, and any label.

    Later prompts may part from it after each part.
    """
    spans, ids, ends = [], [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(Span(len(ids), Image(str(part), None, part[:2])))
            ids += [99] * spans[-1].image.num_tokens
        else:
            ids += part if isinstance(part, list) else range(100 + len(ids), 100 + len(ids) + part)
        ends.append(len(ids))
    sampling = Sampling(max_tokens, seed=ends_at, stop_token_ids=frozenset([END]))
    output_ids = tuple(answer(sampling)[:-1][:answered])
    positions = mrope_positions(len(ids), spans, [0] * len(spans))
    request = Request(name, np.array(ids, np.int32), positions, tuple(spans), sampling, output_ids, alone)
    return replace(request, priority=priority, branch_points=tuple(min(end, len(ids) - 1) for end in ends))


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
    """Each KV slot holds a hash of its token and of the slot before, so it is right only if its whole prefix is.

    A recurrent state is the same hash, but is carried only through the state slots that the plans name.
    """

    def __init__(self, limits):
        self.limits, self.requests = limits, {}
        self.slots, self.features, self.running, self.states = {}, {}, {}, {}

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
        row, recurrent = 0, None
        self._check_runs(plan)
        for (number, start, length, samples), (source, target) in zip(
            plan.chunks.tolist(), plan.states.tolist(), strict=True
        ):
            state, rows, row = self.running[number], range(row, row + length), row + length
            if state.request.alone and state.generated == len(state.request.output_ids):
                assert set(plan.chunks[:, 0]) == {number}
            if rows[0] < plan.num_pending:
                assert length == 1
                assert state.request.id in self.last_result.token_ids
                token_ids[rows[0]] = state.answer[state.generated - 1]
                if token_ids[rows[0]] == END:  # a GPU computes it even so, and samples something
                    self.slots[self._slot(state, start)], ended[state.request.id] = None, [0]
                    self.states[target] = None
                    continue
            recurrent = 0 if source == FRESH else recurrent if source == CONTINUED else self.states[source]
            for index, r in enumerate(rows, start):
                before = self.slots[self._slot(state, index - 1)] if index else 0
                self.slots[self._slot(state, index)] = hash((before, token_ids[r], *plan.positions[r], images.get(r)))
                recurrent = hash((recurrent, token_ids[r], *plan.positions[r], images.get(r)))
            self.states[target] = recurrent
            chunks.append((state, start + length, samples, token_ids[rows[-1]], recurrent))
        assert row == len(token_ids)
        self.last_result = self._sample(chunks)
        self.last_result.token_ids.update(ended)
        if len(plan.chunks) and not samples:
            assert plan.following_token == [*state.request.token_ids, *state.answer][start + length]
        self.last_result = self.last_result._replace(drafts={name: self._draft(plan, name) for name in plan.to_draft})
        return self.last_result

    def _check_runs(self, plan):
        """Runs are computed at the same time, so a slot that one writes must be touched by no other."""
        runs = []
        for number, (source, target) in zip(plan.chunks[:, 0].tolist(), plan.states.tolist(), strict=True):
            if source != CONTINUED:
                runs.append((number, source, []))
            assert number == runs[-1][0]
            assert target < self.limits.num_states
            assert (target != DISCARDED) == bool(self.limits.num_states)
            runs[-1][2].extend([target] * (target != DISCARDED))
        written = [target for _, _, targets in runs for target in targets]
        assert len(set(written)) == len(written)
        assert all(source in targets or source not in written for _, source, targets in runs)
        assert len({number for number, _, _ in runs}) == len(runs)

    def _draft(self, plan, name):
        """An MTP head that misses every 5, and writes to the slots of the tokens that it drafts from."""
        state = self.running[plan.to_draft[name]]
        newest = len(state.request.token_ids) + state.generated - 1
        assert name in self.last_result.token_ids
        assert newest + plan.draft_length - 1 <= self.limits.max_total_tokens
        for index in range(newest, newest + plan.draft_length - 1):
            self.slots[self._slot(state, index)] = None
        return [n % 3 for n in range(state.generated, state.generated + plan.draft_length)]

    def _sample(self, chunks):
        result, rejected = StepResult({}, {}, {}), set()
        for state, end, samples, last_token_id, recurrent in chunks:
            name = state.request.id
            if name in rejected or result.token_ids.get(name, [last_token_id])[-1] != last_token_id:
                rejected.add(name)
                continue
            assert [self.slots[self._slot(state, i)] for i in range(end)] == state.expected[1 : end + 1]
            assert recurrent == state.expected[end] or not self.limits.num_states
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
