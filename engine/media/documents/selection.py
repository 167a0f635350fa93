"""Choosing pages as in a print dialog."""

import re

PageRanges = tuple[tuple[int, int | None], ...]  # the first and last page of each range. None is the file's last.

_MAX_CHARACTERS = 4096
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*([-\N{EN DASH}])\s*([0-9]{1,9})?)?")


def parse_pages(text: str) -> PageRanges:
    """Reads text such as "1-3,7,10-", or raises ValueError."""
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"A list of pages may have at most {_MAX_CHARACTERS} characters")
    ranges = []
    for item in text.split(","):
        if not (match := _RANGE.fullmatch(item.strip())):
            raise ValueError('Pages are given as numbers and ranges, such as "1-3,7", or "5-" for all from the fifth')
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if first == 0:
            raise ValueError("Pages are numbered from 1")
        if last is not None and last < first:
            raise ValueError(f"The range of pages {first}-{last} ends before it begins")
        ranges.append((first, last))
    return tuple(ranges)
