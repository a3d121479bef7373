"""The `PoolingParams` of the Python API, which takes vLLM's fields and is mutable."""

from typing import Any, Self

from pydantic import ConfigDict

from ferrule.frontend.pooling import request as pooling
from ferrule.sampling_params import Unsupported, without_unsupported

_UNSUPPORTED: Unsupported = {"normalize": ((), "a checkpoint pools as its own files say")}


class PoolingParams(pooling.PoolingParams):
    """The settings of `embed`, `score` and `classify`. A bad value raises `InvalidRequestError`.

    A field can be assigned to. A request keeps the values that it was submitted with.
    """

    model_config = ConfigDict(frozen=False)

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**without_unsupported(fields, _UNSUPPORTED))

    def __setattr__(self, name: str, value: Any) -> None:
        checked = PoolingParams(**{name: value})
        if name in PoolingParams.model_fields:
            super().__setattr__(name, getattr(checked, name))

    def clone(self) -> Self:
        return self.model_copy()
