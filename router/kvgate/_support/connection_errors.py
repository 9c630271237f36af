"""Finds the operating system's reason for a failed HTTP request.

httpx's own message is often only "All connection attempts failed". The reason is at the end of the chain of
exceptions.
"""

import httpx


def explain(error: BaseException) -> str:
    """The reason in a few words, for a log line."""
    cause = _system_error(error)
    if isinstance(cause, ConnectionRefusedError):
        return "Connection refused"
    if cause is not None:
        return str(cause.strerror)
    return "timed out" if isinstance(error, httpx.TimeoutException | TimeoutError) else str(error)


def is_connection_refused(error: BaseException) -> bool:
    """Whether nothing was listening on the port."""
    return isinstance(_system_error(error), ConnectionRefusedError)


def _system_error(error: BaseException | None) -> OSError | None:
    while error is not None:
        if isinstance(error, ConnectionRefusedError) or (isinstance(error, OSError) and error.strerror):
            return error
        if isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        else:
            error = error.__cause__ or error.__context__
    return None
