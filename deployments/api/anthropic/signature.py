"""The signature of a thinking block. It proves nothing, but it carries the reasoning that a reply does not show."""

import base64

_PREFIX = "qwen2vl1"  # by which ours are told from those of other servers


def signature_holding(hidden: str) -> str:
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("The signature is damaged. Send it back as it came") from None
