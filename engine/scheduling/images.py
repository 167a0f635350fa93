"""The scheduler's record of the encoder cache: which images' features the shards hold."""

from collections import OrderedDict

from engine.types import Image


class ImageCache:
    """Holds the images that the current step reads, and up to `capacity` tokens of recently used ones."""

    def __init__(self, capacity: int, step_budget: int) -> None:
        self._capacity, self._step_budget = capacity, step_budget
        self._kept: OrderedDict[str, int] = OrderedDict()  # tokens by key, least recently used first
        self._kept_tokens = 0
        self._oversized: set[str] = set()  # kept only while in use, since one would evict all the others
        self._begin_step()

    def __contains__(self, key: str) -> bool:
        return key in self._kept or key in self._oversized

    def use(self, image: Image) -> bool:
        """Reserve the image's features for this step. Returns False if the image must wait for the next step."""
        key, tokens = image.key, image.num_tokens
        if key in self._used:
            return True
        if key in self:
            # An image that a step reads cannot be evicted, so without this limit the cache could grow every step.
            if self._reused_tokens and self._reused_tokens + tokens > max(self._capacity, self._step_budget):
                return False
            self._reused_tokens += tokens
        else:
            # An image cannot be encoded in parts, so one that exceeds the budget is the only new image of its step.
            if self._new and self._new_tokens + tokens > self._step_budget:
                return False
            self._new.append(image)
            self._new_tokens += tokens
        self._used.add(key)
        if tokens > self._capacity:
            self._oversized.add(key)
        else:
            self._kept_tokens += tokens - self._kept.pop(key, 0)
            self._kept[key] = tokens
        return True

    def end_step(self) -> tuple[list[str], list[Image]]:
        """Returns the keys of the images that the shards must free, and the images that they must then encode."""
        freed, new = list(self._oversized - self._used), self._new
        self._oversized &= self._used
        while self._kept_tokens > self._capacity and (oldest := next(iter(self._kept))) not in self._used:
            self._kept_tokens -= self._kept.pop(oldest)
            freed.append(oldest)
        self._begin_step()
        return freed, new

    def clear(self) -> list[str]:
        """Returns the keys of the images that the shards must free."""
        freed = [*self._kept, *self._oversized]
        self._kept.clear()
        self._oversized.clear()
        self._kept_tokens = 0
        self._begin_step()
        return freed

    def _begin_step(self) -> None:
        self._used: set[str] = set()
        self._new: list[Image] = []
        self._new_tokens = self._reused_tokens = 0
