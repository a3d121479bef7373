"""Answers one line of a batch with the server's own code, so it gets just what a client would."""

import logging

from ferrule.batch.request_line import LineError, RequestLine
from ferrule.batch.result_line import Outcome
from ferrule.core.errors import FerruleError
from ferrule.distributed.engine_client import EngineError
from ferrule.frontend.dispatcher import QueueFullError
from ferrule.server.context import ServerContext
from ferrule.server.endpoints import ENDPOINTS
from ferrule.server.error_response import error_response
from ferrule.server.errors import ApiError

logger = logging.getLogger(__name__)


async def answer(context: ServerContext, line: RequestLine) -> Outcome:
    """Returns a line's reply or its error.

    Raises `QueueFullError` or, if no engine is left, `EngineError`: neither is the line's outcome.
    """
    if line.error is not None:
        return Outcome(error=line.error)
    path = line.path if line.path in ENDPOINTS else f"/v1{line.path}"  # as in Azure's files
    if path not in ENDPOINTS:
        reason = f"url: {line.path!r:.200} is not one of {', '.join(ENDPOINTS)}"
        return Outcome(error=LineError("invalid_url", reason))
    while True:
        try:
            return Outcome(200, await ENDPOINTS[path].run(context, line.body))
        except QueueFullError:
            raise
        except EngineError:
            context.frontend.dispatcher.check_engine()  # if another replica lives, try that
        except Exception as error:
            if not isinstance(error, FerruleError):
                logger.exception("line %d could not be answered", line.number)
            return _failure(ApiError.of(error), path)


def _failure(error: ApiError, path: str) -> Outcome:
    body = bytes(error_response(error, {"type": "http", "path": path, "headers": []}).body)
    code = error.code or ("server_error" if error.status >= 500 else "invalid_body")
    return Outcome(error.status, body, LineError(code, error.message))
