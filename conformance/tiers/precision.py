"""Tier 9: the precision that a backend picks holds, however a model's channels are scaled."""

import numpy as np

from ferrule.conformance.check import Checks, NotClaimed, case, require
from ferrule.conformance.compare import LOGPROB_TOLERANCE
from ferrule.conformance.families import reference_for
from ferrule.conformance.reference.ops import log_softmax
from ferrule.conformance.reference.q8_0 import Q8Decoder
from ferrule.conformance.rescaled import RESCALINGS, write_rescaled
from ferrule.conformance.target import Target
from ferrule.conformance.traffic import Traffic, greedy
from ferrule.core.config import Quantization

checks = Checks("precision")

_TOP_TOKENS = 5
_MOST_OF_Q8_0 = 2
"""Seeded weights have no tails, so groups larger than Q8_0's err up to 1.5 times as much."""


def _traffic(target: Target, rescaling: str, quantization: Quantization | None = None) -> Traffic:
    if not {"bfloat16", "float32"} & set(target.dtypes):
        raise NotClaimed("no claimed dtype has bfloat16's range")
    spec = write_rescaled(target.folder, rescaling)
    config = target.side_config(dtype="auto", quantization=quantization)
    traffic = target.traffic(config.model_copy(update={"spec": spec}))
    traffic.rig.reference = reference_for(spec)  # exact, whatever types the backend chose
    return traffic


@checks.add(
    "default",
    rule="with `--dtype auto`, a bfloat16 checkpoint is as accurate as in bfloat16, however its "
    "channels are scaled",
    cause="KV or activations are float16, or integers share a scale across channels",
)
def default(target: Target) -> str:
    errors = []
    for rescaling in RESCALINGS:
        with case(f"rescaled {rescaling}"):
            traffic = _traffic(target, rescaling)
            traffic.tolerance = LOGPROB_TOLERANCE["bfloat16"]
            traffic.run([target.profile.pick(6, 40)], greedy(2, prompt_logprobs=2))
            errors.append(traffic.largest_error)
    return f"logprobs within {max(errors):.1e}"


@checks.add(
    "int8",
    rule=f"on the same models, int8 errs at most {_MOST_OF_Q8_0} times as much as llama.cpp's Q8_0",
    cause="a scale covers channels of very different sizes, or is kept in float16",
)
def int8(target: Target) -> str:
    if "int8" not in target.capabilities.quantizations:
        target.require_refusal("int8", quantization="int8")
    ratios = []
    for rescaling in target.profile.cases(["heads"], ["outliers"]):
        with case(f"rescaled {rescaling}"):
            ours, q8_0 = _errors_beside_q8_0(_traffic(target, rescaling, "int8"), target)
            wanted = f"a logprob error of at most {_MOST_OF_Q8_0} times {q8_0:.2g}"
            require(ours <= _MOST_OF_Q8_0 * q8_0, wanted, f"{ours:.2g}")
            ratios.append(ours / q8_0)
    return f"at most {max(ratios):.2f} times Q8_0's error"


def _errors_beside_q8_0(traffic: Traffic, target: Target) -> tuple[float, float]:
    """The root mean square error of a prompt's top logprobs: the engine's, and Q8_0's."""
    sent = traffic.add(target.profile.pick(16, 48), greedy(1, prompt_logprobs=_TOP_TOKENS))
    traffic.until(lambda: sent.ended, "a prompt to be scored")
    traffic.discard()
    scored = sent.prompt_logprobs
    top = np.array([entry.top_token_ids for entry in scored])
    exact, q8_0 = (
        np.take_along_axis(log_softmax(model.logits(sent.prompt[:-1])), top, 1)
        for model in (traffic.rig.reference, Q8Decoder(traffic.rig.config.spec))
    )
    ours = np.array([entry.top_logprobs for entry in scored])
    return float(np.sqrt(np.mean((ours - exact) ** 2))), float(
        np.sqrt(np.mean((q8_0 - exact) ** 2))
    )
