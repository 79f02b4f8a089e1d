"""What a client is told when its request fails: a status, and a body in its API's shape."""

import logging
import traceback
from typing import Any

from forwardpass.errors import ContextError, EngineError, ForwardPassError, RequestError

Json = dict[str, Any]

_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


class Refusal(ForwardPassError):
    """A request that is turned away with a status of its own."""

    def __init__(
        self, status: int, message: str, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


def explained(error: Exception) -> ForwardPassError:
    """What to tell the client. A bug is logged, but not its text, which may quote a prompt."""
    # Its frames hold the request's body, and the futures that hold the error in turn. Such a
    # cycle would stay until the collector runs, which may be a thousand requests later.
    frames, error.__traceback__ = error.__traceback__, None
    if isinstance(error, EngineError):
        logging.getLogger(__name__).error("%s", error)
    if isinstance(error, ForwardPassError):
        return error
    stack = "".join(traceback.format_tb(frames))
    logging.getLogger(__name__).error("%s while answering:\n%s", type(error).__name__, stack)
    return Refusal(500, f"internal error ({type(error).__name__}): see the server's log")


def status_of(error: ForwardPassError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 500 if isinstance(error, EngineError) else 400


def openai_error(error: ForwardPassError) -> Json:
    status = status_of(error)
    code = error.code if isinstance(error, Refusal) else None
    code = "context_length_exceeded" if isinstance(error, ContextError) else code
    message = str(error)
    if isinstance(error, ContextError) and error.context:  # by these words, agents know to shorten
        count = error.tokens or f"over {error.context}"
        message = (
            f"This model's maximum context length is {error.context} tokens. "
            f"However, your messages resulted in {count} tokens. {message}"
        )
    details = {
        "message": message,
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": error.field if isinstance(error, RequestError | Refusal) else None,
        "code": code or _OPENAI_CODES.get(status),
    }
    return {"error": details}


def ollama_error(error: ForwardPassError) -> Json:
    return {"error": str(error)}


def anthropic_error(error: ForwardPassError) -> Json:
    kind = _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextError) and error.context:  # likewise
        count = error.tokens or f"over {error.context}"
        message = f"prompt is too long: {count} tokens > {error.context} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
