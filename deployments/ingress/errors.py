"""Refusals and failures, with the HTTP status that each deserves. Each wire format gives them a body of its own."""

from engine.errors import AdapterUnreadable, ContextOverflow, RequestError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry: bool = True
    ) -> None:
        """`retry` is false if sending the same request again could do harm."""
        super().__init__(message)
        self.status, self.param, self.code, self.retry = status, param, code, retry
        self.overflow: ContextOverflow | None = None  # for a wire format whose clients expect their own wording

    def headers(self) -> dict[str, str]:
        if not self.retry:
            return {"X-Should-Retry": "false"}  # OpenAI's clients repeat a 5xx unless they get this
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


def unavailable(message: str, retry: bool = True) -> ApiError:
    return ApiError(503, message, code="model_unavailable", retry=retry)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, AdapterUnreadable):
        return ApiError(500, str(error), code="adapter_unreadable")
    if isinstance(error, RequestError):
        refusal = ApiError(400, str(error), error.param)
        if isinstance(error, ContextOverflow):
            refusal.code, refusal.overflow = "context_length_exceeded", error
        return refusal
    if isinstance(error, ApiError):
        return error
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def wrong_task(task: str, advice: str) -> ApiError:
    return ApiError(400, f"This server's model has the task {task}. {advice}", code="wrong_task")
