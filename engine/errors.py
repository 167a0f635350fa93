"""Errors whose message is meant for a user, as it stands."""


class SetupError(Exception):
    """The checkpoint, the settings or the machine keep the model from starting."""


class DoesNotFit(SetupError):
    """There is too little memory."""


class RequestError(ValueError):
    """One request cannot be served. `param` names the field at fault, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class AdapterUnreadable(RequestError):
    """A shard cannot use the stored copy of a request's adapter. The fault is the server's, and not the caller's."""


class ContextOverflow(RequestError):
    """The prompt, or the prompt and the answer that it asks for, are longer than the model can hold."""

    problem = ""  # the last sentence of the message, which names the limit
    # The prompt's tokens, the answer's if those are at fault, and the limit. None if the prompt was not all counted.
    counts: tuple[int, int | None, int] | None = None
