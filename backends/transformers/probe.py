"""Decides whether a model can be served, by running its code at its real config with no weights.

Serving makes each token a batch row, and gives the model no cache. That is right only if tokens
meet nowhere but in the attention function, and that function is asked for nothing that the
`Attention` op lacks. No architecture is trusted to be so: each must pass these comparisons.
"""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

from ferrule.backends.transformers.architecture import (
    assign,
    build_hollow,
    check_cache_layers,
    class_and_config,
    running_transformers,
)
from ferrule.backends.transformers.attention import OWN_MASK, SINKS, Mask
from ferrule.backends.transformers.decoder import Decoder
from ferrule.backends.transformers.packed import Packer
from ferrule.backends.transformers.trace import Record, Trace, first_difference
from ferrule.core.config import ModelSpec
from ferrule.core.errors import ModelError

_NUM_TOKENS = 8
_CACHE_ARGUMENTS = "cache", "past_key_values"
_KNOWN_OPTIONS = {"scaling", "softcap", SINKS, "sliding_window", "is_causal", "dropout"}
_KNOWN_OPTIONS |= {"position_ids", "use_cache", "return_dict", *_CACHE_ARGUMENTS}  # passed through
_SHORTER = "; a lower --max-model-len may avoid that"


class AttentionCall(NamedTuple):
    """What one call of the attention function asks for."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    """The wider of a key and a value."""
    scale: float
    window: int | None
    softcap: float | None
    sinks: bool


class WeightUse(NamedTuple):
    """A weight that the model's code uses only in ways that Ferrule's ops can serve."""

    shape: tuple[int, ...]
    uses: frozenset[str]
    is_head: bool


@dataclass(frozen=True, slots=True)
class ServingPlan:
    """What the probe found out about a model that it accepts."""

    body: str
    output_type: type[ModelOutput]
    hidden_size: int
    attention_calls: list[AttentionCall]
    packable: dict[str, WeightUse]
    unused: list[str]
    """The submodels that text never reaches, such as a vision tower."""


def plan_serving(spec: ModelSpec, max_length: int) -> ServingPlan:
    """Probes a model for sequences of up to `max_length` tokens, or raises `ModelError`."""
    stored = json.dumps(spec.transformers_config)
    return _probe(spec.architecture, stored, spec.vocab_size, max_length)


@lru_cache(maxsize=1)  # the frontend and the runner ask alike, and may share a process
def _probe(architecture: str, stored: str, vocab_size: int, max_length: int) -> ServingPlan:
    with running_transformers("it is built"):
        model_class, config = class_and_config(architecture, json.loads(stored))
        model = build_hollow(model_class, config)
    token_ids = _token_ids(config, vocab_size, min(_NUM_TOKENS, max_length))
    with running_transformers("it is given text alone"):
        plain, body, output_type = _run_plain(model, token_ids)
    unused = _unused_submodels(model, plain)
    for name in unused:
        assign(model, name, None)
    weights = dict(model.named_parameters())
    head = getattr(model.get_output_embeddings(), "weight", None)

    positions = torch.arange(len(token_ids))
    with running_transformers("each token is a batch row"):
        runner = _Runner(Decoder(model, body, output_type), weights, token_ids, max_length)
        served = runner.run(positions)
    if not served.attend.calls:
        raise ModelError("its layers do not use transformers' attention interface")
    if place := first_difference(plain.records, served.trace.records):
        raise ModelError(
            "it mixes tokens or reads their positions outside the attention function: given "
            f"one token a row, it differs from its own forward pass at {place}"
        )
    if served.trace.records[-1].values.shape != (len(token_ids), vocab_size):
        raise ModelError("its logits are not one for each token of the vocabulary")
    _check_far_positions(runner, served, config)

    uses = served.trace.uses
    packable = {
        name: WeightUse(weight.shape, frozenset(uses[name]), weight is head)
        for name, weight in weights.items()
        if Packer.fits(weight.shape, uses[name])
    }
    calls = served.attend.calls
    return ServingPlan(body, output_type, served.hidden_size, calls, packable, unused)


def _token_ids(config: PreTrainedConfig, vocab_size: int, count: int) -> Tensor:
    """Returns a prompt with the special tokens in it, which some models treat apart."""
    token_ids = torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(0))
    for index, name in enumerate(("bos_token_id", "eos_token_id", "pad_token_id")):
        special = getattr(config.get_text_config(), name, None)
        if isinstance(special, int) and 0 <= special < vocab_size:
            token_ids[2 * index % count] = special
    return token_ids


def _run_plain(model: PreTrainedModel, token_ids: Tensor) -> tuple[Trace, str, type[ModelOutput]]:
    """Traces transformers' own eager pass over one sequence, and finds the model's body."""
    names = {each: name for name, each in model.named_modules() if name}
    bodies = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if getattr(output, "last_hidden_state", None) is not None:
            bodies.append((names[module], type(output)))

    hooks = [each.register_forward_hook(note) for each in names]
    with torch.no_grad(), Trace(dict(model.named_parameters())) as trace:
        logits = model(input_ids=token_ids[None], use_cache=False, return_dict=True).logits
    trace.records.append(Record("the logits", logits[0]))
    for hook in hooks:
        hook.remove()
    if not bodies:
        raise ModelError("it has no body that returns hidden states")
    return trace, *bodies[-1]  # the outermost returns last


def _unused_submodels(model: PreTrainedModel, trace: Trace) -> list[str]:
    used = {id(model.get_parameter(name)) for name in trace.uses}
    found: list[str] = []
    for name, module in model.named_modules():
        is_unused = isinstance(module, PreTrainedModel) and used.isdisjoint(
            map(id, module.parameters())
        )
        if is_unused and not name.startswith(tuple(f"{each}." for each in found)):
            found.append(name)
    return found


class _ReferenceAttend:
    """Attends within one sequence as the `Attention` op would, and refuses what the op lacks."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._windows: dict[object, int | None] = {}
        self.calls: list[AttentionCall] = []
        self.inputs: list[Record] = []
        """The queries, keys and values of all tokens but the last."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Mapping[str, Any]
    ) -> Tensor:
        self.calls.append(call := self._describe(q, k, v, mask, options))
        self.inputs += [Record(f"layer {len(self.calls) - 1}", x[:-1].clone()) for x in (q, k, v)]
        q, k, v = (
            x[:, :, 0].transpose(0, 1).repeat_interleave(call.num_heads // x.shape[1], 0)
            for x in (q, k, v)
        )
        scores = q @ k.mT * call.scale
        scores = call.softcap * torch.tanh(scores / call.softcap) if call.softcap else scores
        positions = torch.arange(q.shape[1])
        scores = scores.where(_is_visible(positions[:, None], positions, call.window), -torch.inf)
        if call.sinks:
            scores = torch.cat([scores, options[SINKS].view(-1, 1, 1).expand(-1, q.shape[1], 1)], 2)
        return (scores.softmax(2)[..., : q.shape[1]] @ v).transpose(0, 1)

    def _describe(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, options: Mapping[str, Any]
    ) -> AttentionCall:
        given = {
            name for name, value in options.items() if value is not None and value is not False
        }
        if unknown := given - _KNOWN_OPTIONS:
            raise ModelError(
                f"its attention takes {', '.join(sorted(unknown))}, which Ferrule's lacks"
            )
        if mask is None or options.get("is_causal") is False:
            raise ModelError("its attention is not causal")
        if not isinstance(mask, Mask) or not (mask.padding is None or mask.padding.all()):
            raise ModelError(OWN_MASK)
        is_by_token = all(x.ndim == 4 and x.shape[::2] == (len(q), 1) for x in (q, k, v))
        if not is_by_token or k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
            raise ModelError("its attention does not have one key and value for each token")
        if mask.is_visible not in self._windows:
            self._windows[mask.is_visible] = _window_of(mask, self._max_length)
        window, named = self._windows[mask.is_visible], options.get("sliding_window")
        if named and named < self._max_length and named != window:
            raise ModelError(f"its mask does not have the window of {named} that its layers name")
        scale, softcap = options.get("scaling"), options.get("softcap")
        return AttentionCall(
            num_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            head_size=max(k.shape[3], v.shape[3]),
            scale=q.shape[3] ** -0.5 if scale is None else float(scale),
            window=window,
            softcap=float(softcap) if softcap else None,
            sinks=SINKS in given,
        )


def _window_of(mask: Mask, max_length: int) -> int | None:
    """Returns the window that a mask stands for, by trying it on queries near and far."""
    keys, zero = torch.arange(max_length), torch.tensor(0)

    def row(query: int) -> Tensor:
        try:
            return mask.is_visible(zero, zero, torch.tensor(query), keys).expand(max_length)
        except IndexError:  # the rule looks something up for each token of the step
            raise ModelError("its mask depends on the tokens, and not only on positions") from None

    if row(0)[1:].any():
        raise ModelError("its attention is not causal")
    window = int(row(max_length - 1).sum())
    for query in {0, 1, window - 1, window, max_length // 3, max_length - 2, max_length - 1}:
        if 0 <= query < max_length and not row(query).equal(_is_visible(query, keys, window)):
            raise ModelError(f"its mask is chunked or sparse, and no sliding window{_SHORTER}")
    return window if window < max_length else None


def _is_visible(queries: Tensor | int, keys: Tensor, window: int | None) -> Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


class _Run(NamedTuple):
    trace: Trace
    attend: _ReferenceAttend
    hidden_size: int


@dataclass
class _Runner:
    """Traces a hollow model in the way that it would be served."""

    decoder: Decoder
    weights: Mapping[str, Tensor]
    token_ids: Tensor
    max_length: int

    def run(self, positions: Tensor, **arguments: Any) -> _Run:
        attend = _ReferenceAttend(self.max_length)
        with Trace(self.weights) as trace:
            hidden = self.decoder.hidden_states(self.token_ids, positions, attend, **arguments)
            logits = self.decoder.logits(hidden)
        trace.records.append(Record("the logits", logits))
        return _Run(trace, attend, hidden.shape[1])


class _LongCache(DynamicCache):
    """A cache that claims to hold `length` tokens, and keeps none."""

    def __init__(self, config: PreTrainedConfig, length: int) -> None:
        super().__init__(config=config)
        self._length = length
        self.updated_layers: list[int] = []

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._length

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self.updated_layers.append(layer_idx)
        return key_states, value_states


def _check_far_positions(runner: _Runner, near: _Run, config: PreTrainedConfig) -> None:
    """Refuses what shows only in a long sequence, which is too long to run."""
    positions, last = torch.arange(len(runner.token_ids)), runner.max_length - 1
    accepted = inspect.signature(runner.decoder.body.forward).parameters
    argument = next((name for name in _CACHE_ARGUMENTS if name in accepted), _CACHE_ARGUMENTS[0])
    with running_transformers("it is given a KV cache"):
        cache = _LongCache(config, last)
        cached = runner.run(positions, use_cache=True, **{argument: cache})
    check_cache_layers(cache, config)  # the model may have added some
    if not cache.updated_layers or len(set(cache.updated_layers)) < len(cache.updated_layers):
        raise ModelError("it does not write each layer of its KV cache once for each token")
    if place := first_difference(near.trace.records, cached.trace.records):
        raise ModelError(f"it reads the length of its KV cache, as shows at {place}{_SHORTER}")

    with running_transformers(f"a token is at position {last}"):
        far = runner.run(torch.cat([positions[:-1], torch.tensor([last])]))
    if far.attend.calls != near.attend.calls or first_difference(
        near.attend.inputs, far.attend.inputs
    ):
        raise ModelError(f"its rope or attention depends on the sequence's length{_SHORTER}")
