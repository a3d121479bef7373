"""The state that all routes share, and the steps that every request body goes through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import Request
from pydantic import ValidationError

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.frontend import Frontend
from ferrule.server.base_request import BaseRequest
from ferrule.server.errors import UnknownModelError, to_request_error
from ferrule.server.json_body import parse_object, read_body
from ferrule.server.options import HttpOptions
from ferrule.server.unknown_fields import IgnoredFieldLogger

_Body = TypeVar("_Body", bound=BaseRequest)
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class ServerContext:
    """Gives routes the frontend, the server's options and the served model names."""

    frontend: Frontend
    options: HttpOptions
    model_names: Sequence[str]
    _ignored_fields: IgnoredFieldLogger = field(default_factory=IgnoredFieldLogger, init=False)

    def resolve_model(self, name: str | None) -> str:
        """Returns `name` if it is served, and the first served name if none is given."""
        if name and name not in self.model_names:
            raise UnknownModelError(
                f"model: {name!r:.200} is not served here; {self.model_names[0]!r} is", "model"
            )
        return name or self.model_names[0]

    async def handle(
        self, request: Request, body_type: type[_Body], handler: Callable[[_Body], _T]
    ) -> _T:
        """Reads the request's body, then parses it and calls `handler` in a worker thread."""
        self.frontend.check_capacity()
        return await self.parse(await read_body(request, self.options), body_type, handler)

    async def parse(
        self, content: bytes | bytearray, body_type: type[_Body], handler: Callable[[_Body], _T]
    ) -> _T:
        """Parses a JSON body and calls `handler` with it, both in a worker thread."""

        def parse_and_handle() -> _T:
            try:
                body = body_type.model_validate(parse_object(content, self.options.max_json_depth))
            except ValidationError as error:
                raise to_request_error(error, body_type.accepted_types) from None
            body.model = self.resolve_model(body.model)
            self._ignored_fields.log(body.refuse_unsupported())
            try:
                return handler(body)
            except InvalidRequestError as error:
                raise body.rename_error_field(error) from None

        return await self.frontend.prepare(len(content), parse_and_handle)
