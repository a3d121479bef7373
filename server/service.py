"""What all routes share: the front, the options, the model's names, and the way to read a body."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import Request
from pydantic import ValidationError

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.frontend import Frontend
from ferrule.server.errors import UnknownModelError, refusal_of
from ferrule.server.json_body import parse_object, read_bytes
from ferrule.server.openai.protocol import Body
from ferrule.server.openai.unknown_fields import IgnoredFields
from ferrule.server.options import HttpOptions

_B = TypeVar("_B", bound=Body)
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Service:
    frontend: Frontend
    options: HttpOptions
    model_names: Sequence[str]
    _ignored: IgnoredFields = field(default_factory=IgnoredFields, init=False)

    def served(self, name: str | None) -> str:
        """A request that names no model gets the first."""
        if name and name not in self.model_names:
            raise UnknownModelError(
                f"model: {name!r:.200} is not served here; {self.model_names[0]!r} is", "model"
            )
        return name or self.model_names[0]

    async def read(self, request: Request, body_type: type[_B], use: Callable[[_B], _T]) -> _T:
        """Parses and checks the body and calls `use`, all off the event loop."""
        self.frontend.check_room()
        content = await read_bytes(request, self.options)

        def work() -> _T:
            try:
                body = body_type.model_validate(parse_object(content, self.options.max_json_depth))
            except ValidationError as error:
                raise refusal_of(error) from None
            body.model = self.served(body.model)
            body.refuse_unsupported()
            self._ignored.log(body.ignored)
            try:
                return use(body)
            except InvalidRequestError as error:
                raise body.in_its_own_words(error) from None

        return await self.frontend.prepare(len(content), work)
