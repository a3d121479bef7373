"""The settings of the HTTP server. Each field is a flag of `ferrule serve`."""

import re
from typing import Annotated, Literal

from pydantic import Field, StringConstraints, ValidationInfo, field_validator

from ferrule.core.validated import Validated

_Name = Annotated[str, Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_HOST = re.compile(
    r"(?:https?://)?((?:\*|(?:\*\.)?[\w.-]+|\[[\da-f:.]+\])(?::\d{1,5})?)/?", re.ASCII
)


class HttpOptions(Validated):
    """The server's address, its access control, and its limits on requests."""

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes a free one.")
    served_model_name: tuple[_Name, ...] = Field(
        default=(), description="The model's names in the API. Default: MODEL."
    )
    api_key: tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...] = (
        Field(
            default=(),
            repr=False,
            description="Keys that open the routes. Default: FERRULE_API_KEY, else VLLM_API_KEY.",
        )
    )
    allowed_origins: tuple[_Name, ...] = Field(
        default=(), description="Web origins that may call the API, or *. Default: none."
    )
    allowed_hosts: tuple[_Name, ...] = Field(
        default=(),
        description="Names by which a proxy or its clients reach the server, *.DOMAIN, or *. "
        "Default: loopback's alone, on loopback without a key; otherwise any.",
    )
    ssl_certfile: _Name | None = Field(default=None, description="Serve HTTPS with this PEM file.")
    ssl_keyfile: _Name | None = Field(
        default=None, description="The private key, if the certificate's file does not hold it."
    )
    root_path: str = Field(
        default="", pattern=r"^(/[^/]+)*/?$", description="The prefix that a proxy serves it under."
    )
    disable_uvicorn_access_log: bool = Field(
        default=False, description="Do not log a line for each request."
    )
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = Field(
        default="info", description="From warning up, requests are not logged."
    )
    max_body_bytes: int = Field(default=8 * 2**20, ge=1, description="The largest request body.")
    max_total_body_bytes: int = Field(
        default=512 * 2**20, ge=1, description="The bodies of all open requests together."
    )
    # llguidance's JSON reader gives up at 128, and a schema sits a few levels inside a grammar.
    max_json_depth: int = Field(
        default=64, ge=8, le=120, description="The deepest nesting in a body or a JSON schema."
    )
    max_n: int = Field(default=128, ge=1, le=1024, description="Most samples of one prompt.")
    max_reply_tokens: int = Field(
        default=2**22, ge=1, description="Most tokens that one reply holds, over all its choices."
    )
    max_reply_logprobs: int = Field(
        default=2**20, ge=1, description="Most logprobs that one reply holds, over all its choices."
    )
    max_stop_strings: int = Field(default=32, ge=0, description="Most stop strings in a request.")
    max_stop_length: int = Field(default=512, ge=1, description="Most characters in a stop string.")
    client_timeout: _Seconds = Field(
        default=60, description="Seconds that a client may stall while sending or reading."
    )
    sse_keep_alive_interval: float = Field(
        default=10,
        ge=0,
        le=86_400,
        description="Seconds of silence after which a stream shows life. 0 is never.",
    )
    shutdown_timeout: float = Field(
        default=30, ge=0, le=86_400, description="Seconds that open requests get after SIGTERM."
    )

    @field_validator("allowed_origins")
    @classmethod
    def _normalize_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_normalize_origin, origins))

    @field_validator("allowed_hosts")
    @classmethod
    def _normalize_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_normalize_host, hosts))

    @field_validator("ssl_keyfile")
    @classmethod
    def _require_certfile(cls, keyfile: str | None, info: ValidationInfo) -> str | None:
        if keyfile is not None and info.data.get("ssl_certfile") is None:
            raise ValueError("it needs --ssl-certfile too")
        return keyfile

    @field_validator("root_path")
    @classmethod
    def _strip_trailing_slash(cls, path: str) -> str:
        return path.removesuffix("/")


def _normalize_origin(origin: str) -> str:
    """Writes an origin as browsers send it: in lower case, with no last slash or default port."""
    origin = re.sub(r"(?<=[^/])/$", "", origin.strip().lower())
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _normalize_host(host: str) -> str:
    if (match := _HOST.fullmatch(host.strip().lower())) is None:
        raise ValueError(f"{host!r} is not a host like llm.example.com, *.example.com or [fd00::1]")
    return match[1]
