"""The attention and mask functions that are registered with transformers, and what they call.

Each token is a batch row of its own, as in a decode step, so that the model's code can pass
nothing between tokens. Queries, keys and values are thus `[tokens, heads, 1, head_size]`.
"""

from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from ferrule.backends.sdk_torch import torch_dtype
from ferrule.core.contract.attention import Attention, AttentionParams
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree

IMPLEMENTATION = "ferrule"
"""The name under which transformers knows these functions."""
SINKS = "s_aux"
"""transformers' name for the argument that holds each head's sink."""
OWN_MASK = "it builds or changes its attention mask itself, as ALiBi and sparse attention do"


class _OwnMaskError(ModelError, AttributeError):
    """The model's code takes a `Mask` for a tensor."""


@dataclass(frozen=True, slots=True)
class Mask:
    """What stands for an attention mask: the rule that transformers would build it from."""

    is_visible: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """A function of the batch row, the head, the query's position and the key's."""
    padding: Tensor | None

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise _OwnMaskError(OWN_MASK)

    def __getattr__(self, name: object) -> NoReturn:
        raise _OwnMaskError(OWN_MASK)

    __getitem__ = __getattr__


class Attend(Protocol):
    """One forward pass's attention. It returns `[tokens, heads, value_size]`."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Mapping[str, Any]
    ) -> Tensor: ...


class PagedAttend:
    """Gives a forward pass's calls to the `Attention` ops in turn, each with its own KV cache."""

    def __init__(
        self,
        ops: Sequence[Attention[Tensor]],
        rope_tables: Mapping[int, Tensor],
        kv: MutableSequence[Tree],
        metas: Sequence[Tree],
    ) -> None:
        self._ops, self._rope_tables, self._kv, self._metas = ops, rope_tables, kv, metas
        self.num_calls = 0

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Mapping[str, Any]
    ) -> Tensor:
        index, self.num_calls = self.num_calls, self.num_calls + 1
        op, sinks = self._ops[index], options.get(SINKS)
        size, dtype = op.spec.head_size, torch_dtype(op.precision.activations)

        def as_rows(x: Tensor) -> Tensor:  # zeros change no score
            padded = x if x.shape[-1] == size else functional.pad(x, (0, size - x.shape[-1]))
            return padded.reshape(len(x), -1).to(dtype).contiguous()

        sinks = None if sinks is None else sinks.float().flatten()
        params = AttentionParams(self._rope_tables[size], sinks=sinks)
        out, self._kv[index] = op(
            params, as_rows(q), as_rows(k), as_rows(v), self._kv[index], self._metas[index]
        )
        return out.reshape(len(q), -1, size)[..., : v.shape[-1]].to(q.dtype)


_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    """Sends a forward pass's attention to `attend`. Not every model would pass on an argument."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _attend.get()(query, key, value, attention_mask, options)[:, None].contiguous(), None


def _mask(mask_function: Any, attention_mask: Tensor | None = None, **_: Any) -> Mask:
    return Mask(mask_function, attention_mask)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
