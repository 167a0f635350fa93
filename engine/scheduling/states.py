"""The pool of recurrent states, which also holds the prefix cache's snapshots of them."""

from collections.abc import Iterable

from engine.scheduling.sequence import Sequence
from engine.scheduling.snapshots import Snapshots
from engine.types import DISCARDED, FRESH

_MOST_SNAPSHOTS = 8  # for one prompt, so that a prompt with many images does not evict every other's


class StatePool:
    """A slot holds the state of a running sequence, the state after one of its draft tokens, or a snapshot.

    A state cannot be cut back to an earlier token, so cached pages are usable only up to a snapshot. A snapshot is the
    state at the end of a page, under that page's key. It is read-only, and stays until its slot is needed.

    States are never copied. A chunk reads its state from one slot and writes it to another, which is how a snapshot is
    both taken and restored.

    A model without recurrent layers has a pool of no slots, which never stands in the way of anything.
    """

    def __init__(self, num_states: int, page_size: int) -> None:
        self._num_states, self._page_size = num_states, page_size
        self._blank = list(reversed(range(num_states)))  # a stack, so that unneeded memory is never touched
        self._snapshots = Snapshots()
        self._pinned: set[int] = set()  # snapshots that the plan being written uses, or that a sequence has yet to read
        self._unwritten: set[bytes] = set()  # snapshots that the plan being written takes

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._snapshots) - len(self._pinned)

    @property
    def num_snapshots(self) -> int:
        return len(self._snapshots)

    @property
    def num_used(self) -> int:
        """The slots that running sequences and their drafts hold."""
        return self._num_states - len(self._blank) - len(self._snapshots)

    def usable_pages(self, sequence: Sequence, cached_pages: int) -> int:
        """How many of a sequence's cached pages it can start after."""
        if not self._num_states:
            return cached_pages
        return next((n for n in range(cached_pages, 0, -1) if sequence.page_key(n - 1) in self._snapshots), 0)

    def may_start(self, sequence: Sequence, usable_pages: int) -> bool:
        """A step computes all its sequences at once, so one whose snapshot this step takes must wait for the next."""
        if not self._num_states:
            return True
        return self.num_free > 0 and not (usable_pages and sequence.page_key(usable_pages - 1) in self._unwritten)

    def start(self, sequence: Sequence, usable_pages: int, cached_pages: int, snapshots: bool) -> None:
        """Give the sequence a slot, and choose where it takes snapshots."""
        if not self._num_states:
            return
        if usable_pages:
            sequence.state_source = self._snapshots.use(sequence.page_key(usable_pages - 1))
            self._pinned.add(sequence.state_source)
            if not self.num_free:  # the snapshot's was the only free slot, so the sequence takes it over
                self._pinned.remove(sequence.state_source)
        sequence.state_slot = self._take()
        if snapshots:
            # Where the cached pages end, this prompt parted from an earlier one, and so may the next.
            pages = {cached_pages, *(point // self._page_size for point in sequence.request.branch_points)}
            points = [n * self._page_size for n in sorted(pages) if n > usable_pages]
            # The last points serve this chat's next turn, and the first is the one that other chats share.
            most = max(1, min(_MOST_SNAPSHOTS, self._num_states // 4))
            del points[min(1, most - 1) : max(0, len(points) - most + min(1, most - 1))]
            sequence.snapshot_points = points
            if usable_pages and points:
                self._snapshots.supersede(sequence.page_key(usable_pages - 1))

    def snapshots_until(self, sequence: Sequence, end: int) -> dict[int, int]:
        """Take the snapshots that the sequence passes on its way to token `end`. Returns their slots, by token."""
        slots = {}
        while sequence.snapshot_points and sequence.snapshot_points[0] <= end:
            point = sequence.snapshot_points.pop(0)
            key = sequence.page_key(point // self._page_size - 1)
            if key in self._snapshots:
                self._snapshots.use(key)
            elif self.num_free:
                slots[point] = self._take()
                self._snapshots.add(key, slots[point], last=not sequence.snapshot_points)
                self._pinned.add(slots[point])
                self._unwritten.add(key)
        return slots

    def for_draft(self, sequence: Sequence, length: int, spare: int) -> int:
        """Give each draft token a slot, so that the state can go back to any of them. Returns how many got one."""
        if not self._num_states:
            return length
        # A snapshot saves a prefill and a draft only a step, so drafts evict none from the first half of the pool.
        affordable = len(self._blank) + max(0, len(self._snapshots) - self._num_states // 2)
        sequence.draft_slots = [self._take() for _ in range(min(length, min(affordable, self.num_free) - spare))]
        return len(sequence.draft_slots)

    def settle_draft(self, sequence: Sequence, accepted: int) -> None:
        slots = [sequence.state_slot, *sequence.draft_slots]
        if sequence.draft_slots:
            sequence.state_source = sequence.state_slot = slots.pop(accepted)
            self._blank += slots
            sequence.draft_slots = []

    def release(self, sequence: Sequence) -> None:
        if self._num_states:
            self._blank += [*sequence.draft_slots, sequence.state_slot]
        sequence.state_source, sequence.state_slot, sequence.draft_slots = FRESH, DISCARDED, []

    def end_step(self, running: Iterable[Sequence]) -> None:
        if self._pinned:
            self._pinned &= {sequence.state_source for sequence in running}
            self._unwritten.clear()

    def reset_prefix_cache(self) -> None:
        self._blank += self._snapshots.clear()
        self._pinned.clear()
        self._unwritten.clear()

    def _take(self) -> int:
        return self._blank.pop() if self._blank else self._snapshots.evict(self._pinned)
