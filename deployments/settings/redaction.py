"""Taking secrets out of a message that quotes what a user typed."""

import re

_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*@|(?<![^\s'\",=\[])[^\s'\",=\[/:@]+:[^\s/]*@")
# This finds a key in a URL's query, or one that a misplaced line has made part of another setting's value.
_NAMED = re.compile(
    r"((?:key|token|password|secret|signature)['\"]?(?:=|:(?! )|': )|api[-_]key: +|--api-key +)\S+", re.I
)


def without_secrets(message: str) -> str:
    return _NAMED.sub(r"\1***", _URL_CREDENTIALS.sub("***@", message))


def name_only(typed: object) -> str:
    """Returns a flag's or a key's name without any value that is stuck to it, as in `api_key:123`."""
    return re.split(r"[^\w-]", str(typed), maxsplit=1)[0]
