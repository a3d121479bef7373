"""What to load, and how hard. Each field is named after its flag."""

import json
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from ferrule.core.errors import ConfigError
from ferrule.core.validated import Validated

_CHAT_PATH = "/chat/completions"


class _Flags(Validated):
    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def _refusal(cls, message: str, field: str | None) -> ConfigError:
        name, _, reason = message.partition(": ")
        return ConfigError(f"--{name.replace('_', '-')}: {reason}")


class Target(_Flags):
    """The server. It holds the key, so it stays out of reports."""

    base_url: str
    backend: Literal["openai", "openai-chat", "vllm"] | None
    endpoint: str | None
    model: str | None
    api_key: str | None = Field(repr=False)
    header: list[str] = Field(repr=False)
    request_timeout: float = Field(gt=0)
    ready_check_timeout_sec: float = Field(ge=0)

    @field_validator("base_url")
    @classmethod
    def _keep_the_root(cls, url: str) -> str:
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
    def _fit_the_backend(cls, path: str | None, info: ValidationInfo) -> str | None:
        if path is not None and not path.startswith("/"):
            raise ValueError(f"{path!r} is not a path such as /v1/completions")
        if path and _CHAT_PATH in path and info.data.get("backend") in ("openai", "vllm"):
            raise ValueError(f"{path} needs --backend openai-chat")
        return path

    @field_validator("api_key")
    @classmethod
    def _fit_in_a_header(cls, key: str | None) -> str | None:
        if key and not key.isprintable():
            raise ValueError("it holds a line break or another control character")
        return key

    @field_validator("header")
    @classmethod
    def _be_pairs(cls, headers: list[str]) -> list[str]:
        if not all(header.find("=") > 0 and header.isprintable() for header in headers):
            raise ValueError("each must be KEY=VALUE, on one line")
        return headers

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat" or _CHAT_PATH in (self.endpoint or "")

    @property
    def url(self) -> str:
        usual = f"/v1{_CHAT_PATH}" if self.is_chat else "/v1/completions"
        return self.base_url + (self.endpoint or usual)

    @property
    def models_url(self) -> str:
        return f"{self.base_url}/v1/models"

    @property
    def headers(self) -> dict[str, str]:
        bearer = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return bearer | dict(header.split("=", 1) for header in self.header)


class Load(_Flags):
    """The requests and their timing. The same values give the same load."""

    num_prompts: int = Field(ge=1)
    random_input_len: int = Field(ge=1)
    random_output_len: int = Field(ge=1)
    random_range_ratio: float = Field(ge=0, lt=1)
    random_prefix_len: int = Field(ge=0)
    request_rate: float | None = Field(gt=0)
    """None sends all at once."""
    burstiness: float | None = Field(ge=0.01, le=1e6)
    """The shape of the gamma distribution of the gaps. None makes them equal."""
    max_concurrency: int | None = Field(ge=1)
    num_warmups: int = Field(ge=0)
    temperature: float = Field(ge=0)
    ignore_eos: bool
    extra_body: dict[str, Any]
    seed: int

    @field_validator("request_rate", "burstiness", mode="before")
    @classmethod
    def _spell_infinity_for_json(cls, value: object) -> object:
        return None if value == float("inf") else value

    @field_validator("extra_body", mode="before")
    @classmethod
    def _parse(cls, fields: object) -> object:
        return json.loads(fields) if isinstance(fields, str) else fields

    @field_validator("extra_body")
    @classmethod
    def _leave_one_stream(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("stream", True) is not True or fields.get("n", 1) != 1:
            raise ValueError("latencies are those of one streamed choice; leave out stream and n")
        return fields


def parse_percentiles(listed: str) -> list[float]:
    try:
        percentiles = sorted({float(each) for each in listed.split(",")})
    except ValueError:
        percentiles = []
    if not percentiles or not all(0 <= each <= 100 for each in percentiles):
        raise ConfigError(f"--metric-percentiles: {listed!r} is not a list such as 50,90,99.9")
    return percentiles
