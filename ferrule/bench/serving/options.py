"""The options of `ferrule bench serve`. Each field is a flag and holds its default."""

import json
from random import randrange
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated

_CHAT_PATH = "/chat/completions"


class _Flags(Validated):
    """Options whose errors name the flag, where `Validated` names the field."""

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def _refusal(cls, message: str, field: str | None) -> ConfigError:
        name, _, reason = message.partition(": ")
        return ConfigError(f"--{name.replace('_', '-')}: {reason}")


class TargetOptions(_Flags):
    """The server to measure. It holds the API key, so it is left out of reports."""

    base_url: str
    backend: Literal["openai", "openai-chat", "vllm"] | None = Field(
        default=None, description="Completions (the default) or chat."
    )
    endpoint: str | None = Field(default=None, description="Default: the backend's path under /v1.")
    model: str | None = Field(default=None, description="Default: the first in /v1/models.")
    api_key: str | None = Field(
        default=None, repr=False, description="Default: FERRULE_API_KEY, else OPENAI_API_KEY."
    )
    header: tuple[str, ...] = Field(default=(), repr=False, description="KEY=VALUE; repeatable.")
    request_timeout: float = Field(
        default=600, gt=0, description="Seconds that a request may take."
    )
    ready_check_timeout_sec: float = Field(
        default=0, ge=0, description="Seconds to wait for a server that is starting."
    )

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise ValueError("pass credentials with --api-key or --header, not in the URL")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"{url!r} is not of the form http://HOST:PORT")
        if parts.query or parts.fragment:
            raise ValueError("a query belongs in --endpoint")
        return url.rstrip("/").removesuffix("/v1")  # OpenAI's clients want the suffix, vLLM's not

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, path: str | None, info: ValidationInfo) -> str | None:
        if path is not None and not path.startswith("/"):
            raise ValueError(f"{path!r} is not a path such as /v1/completions")
        if path and _CHAT_PATH in path and info.data.get("backend") in ("openai", "vllm"):
            raise ValueError(f"{path} needs --backend openai-chat")
        return path

    @field_validator("api_key")
    @classmethod
    def _check_api_key(cls, key: str | None) -> str | None:
        if key and not key.isprintable():
            raise ValueError("it holds a line break or another control character")
        return key

    @field_validator("header")
    @classmethod
    def _check_headers(cls, headers: tuple[str, ...]) -> tuple[str, ...]:
        if not all(header.find("=") > 0 and header.isprintable() for header in headers):
            raise ValueError("each must be KEY=VALUE, on one line")
        return headers

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat" or _CHAT_PATH in (self.endpoint or "")

    @property
    def url(self) -> str:
        default = f"/v1{_CHAT_PATH}" if self.is_chat else "/v1/completions"
        return self.base_url + (self.endpoint or default)

    @property
    def models_url(self) -> str:
        return f"{self.base_url}/v1/models"

    @property
    def headers(self) -> dict[str, str]:
        bearer = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return bearer | dict(header.split("=", 1) for header in self.header)


class LoadOptions(_Flags):
    """The requests to send and their timing. Equal values give identical requests."""

    num_prompts: int = Field(default=32, ge=1, description="Requests to send.")
    random_input_len: int = Field(default=128, ge=1, description="Tokens in a prompt.")
    random_output_len: int = Field(default=64, ge=1, description="Tokens in a reply.")
    random_range_ratio: float = Field(
        default=0.0, ge=0, lt=1, description="Both lengths vary by up to this fraction, either way."
    )
    random_prefix_len: int = Field(default=0, ge=0, description="Further tokens that all share.")
    request_rate: float | None = Field(
        default=None, gt=0, description="Requests a second. Default: inf, which sends all at once."
    )
    burstiness: float | None = Field(
        default=1.0, ge=0.01, le=1e6, description="1 is Poisson, less is burstier, inf is even."
    )
    max_concurrency: int | None = Field(default=None, ge=1, description="Most requests in flight.")
    num_warmups: int = Field(default=0, ge=0, description="Unmeasured requests to send first.")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy.")
    ignore_eos: bool = Field(default=True, description="Ask for replies of the full length.")
    extra_body: dict[str, Any] = Field(default_factory=dict, description="More fields, as JSON.")
    seed: int = Field(
        default_factory=lambda: randrange(2**31),
        description="Default: a new one, so that a rerun finds nothing cached.",
    )

    @field_validator("request_rate", "burstiness", mode="before")
    @classmethod
    def _infinity_to_none(cls, value: object) -> object:
        """Stores infinity as None, because JSON cannot hold it."""
        return None if value == float("inf") else value

    @field_validator("extra_body", mode="before")
    @classmethod
    def _parse_json(cls, fields: object) -> object:
        return json.loads(fields) if isinstance(fields, str) else fields

    @field_validator("extra_body")
    @classmethod
    def _check_extra_body(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("stream", True) is not True or fields.get("n", 1) != 1:
            raise ValueError("latencies are those of one streamed choice; leave out stream and n")
        return fields


def parse_percentiles(text: str) -> list[float]:
    try:
        percentiles = sorted({float(each) for each in text.split(",")})
    except ValueError:
        percentiles = []
    if not percentiles or not all(0 <= each <= 100 for each in percentiles):
        raise ConfigError(f"--metric-percentiles: {text!r} is not a list such as 50,90,99.9")
    return percentiles
