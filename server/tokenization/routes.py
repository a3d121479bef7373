"""The routes that convert between text and token ids, and their request bodies."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.server.base_request import BaseRequest, ListOf
from ferrule.server.chat_template_fields import ChatTemplateFields
from ferrule.server.context import ServerContext
from ferrule.server.json_body import openapi_body
from ferrule.server.json_encoding import encode_in_pieces, encode_token_strings


class TokenizeRequest(BaseRequest, ChatTemplateFields):
    """The body of `/tokenize`: a prompt, or a chat to render."""

    prompt: str | None = None
    messages: ListOf[dict[str, Any]] | None = None
    return_token_strs: bool = False

    def encode(self, input_processor: InputProcessor) -> TokenizedPrompt:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("prompt: give either this or messages", "prompt")
        if self.prompt is None:
            return input_processor.render(self._chat_request())
        add_special_tokens = self.add_special_tokens is not False
        return input_processor.tokenizer.encode(self.prompt, add_special_tokens=add_special_tokens)


class DetokenizeRequest(BaseRequest):
    """The body of `/detokenize`."""

    tokens: ListOf[int]


def create_router(context: ServerContext) -> APIRouter:
    router, input_processor = APIRouter(), context.frontend.input_processor

    @router.post("/tokenize", openapi_extra=openapi_body(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        def respond(body: TokenizeRequest) -> Response:
            token_ids, token_strs = body.encode(input_processor).token_ids, None
            if body.return_token_strs:
                token_strs = encode_token_strings(input_processor.tokenizer.token_names, token_ids)
            return _json_response(
                count=len(token_ids),
                max_model_len=input_processor.limits.max_model_len,
                tokens=token_ids,
                token_strs=token_strs,
            )

        return await context.handle(request, TokenizeRequest, respond)

    @router.post("/detokenize", openapi_extra=openapi_body(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        def respond(body: DetokenizeRequest) -> Response:
            return _json_response(prompt=input_processor.decode(body.tokens))

        return await context.handle(request, DetokenizeRequest, respond)

    return router


def _json_response(**fields: object) -> Response:
    return Response(b"".join(encode_in_pieces(fields)), media_type="application/json")
