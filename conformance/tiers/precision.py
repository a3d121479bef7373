"""Checks that a backend's precision stays accurate on models with unequally scaled channels."""

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, case, require
from ferrule.conformance.compare import LOGPROB_TOLERANCE
from ferrule.conformance.families import reference_for
from ferrule.conformance.harness.traffic import TrafficGenerator, greedy
from ferrule.conformance.reference.ops import log_softmax
from ferrule.conformance.reference.q8_0 import Q8Decoder
from ferrule.conformance.rescaled_weights import RESCALINGS, write_rescaled
from ferrule.core.config import Quantization

checks = Checks("precision")

_TOP_TOKENS = 5
_MAX_ERROR_RATIO = 2
"""The allowed int8 error as a multiple of Q8_0's. Larger scale groups reach 1.5 when correct."""


def _traffic(
    target: BackendUnderTest, rescaling: str, quantization: Quantization | None = None
) -> TrafficGenerator:
    if not {"bfloat16", "float32"} & set(target.dtypes):
        raise NotClaimed("no claimed dtype has bfloat16's range")
    spec = write_rescaled(target.folder, rescaling)
    config = target.secondary_config(dtype="auto", quantization=quantization)
    traffic = target.traffic(config.model_copy(update={"spec": spec}))
    traffic.harness.reference = reference_for(spec)  # exact, whatever types the backend chose
    return traffic


@checks.add(
    "default",
    rule="with `--dtype auto`, a bfloat16 checkpoint is as accurate as in bfloat16, however its "
    "channels are scaled",
    cause="KV or activations are float16, or integers share a scale across channels",
)
def default(target: BackendUnderTest) -> str:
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
    rule=f"on the same models, int8 errs at most {_MAX_ERROR_RATIO} times as much as "
    "llama.cpp's Q8_0",
    cause="a scale covers channels of very different sizes, or is kept in float16",
)
def int8(target: BackendUnderTest) -> str:
    if "int8" not in target.capabilities.quantizations:
        target.require_refusal("int8", quantization="int8")
    ratios = []
    for rescaling in target.profile.cases(["heads"], ["outliers"]):
        with case(f"rescaled {rescaling}"):
            ours, q8_0 = _rms_errors(_traffic(target, rescaling, "int8"), target)
            wanted = f"a logprob error of at most {_MAX_ERROR_RATIO} times {q8_0:.2g}"
            require(ours <= _MAX_ERROR_RATIO * q8_0, wanted, f"{ours:.2g}")
            ratios.append(ours / q8_0)
    return f"at most {max(ratios):.2f} times Q8_0's error"


def _rms_errors(traffic: TrafficGenerator, target: BackendUnderTest) -> tuple[float, float]:
    """Returns the RMS error of a prompt's top logprobs in the engine, and in Q8_0."""
    sent = traffic.add(target.profile.pick(16, 48), greedy(1, prompt_logprobs=_TOP_TOKENS))
    traffic.until(lambda: sent.ended, "a prompt to be scored")
    traffic.discard()
    scored = sent.prompt_logprobs
    top = np.array([entry.top_token_ids for entry in scored])
    exact, q8_0 = (
        np.take_along_axis(log_softmax(model.logits(sent.prompt[:-1])), top, 1)
        for model in (traffic.harness.reference, Q8Decoder(traffic.harness.config.spec))
    )
    ours = np.array([entry.top_logprobs for entry in scored])
    errors = np.sqrt(np.mean((np.stack([ours, q8_0]) - exact) ** 2, axis=(1, 2)))
    return float(errors[0]), float(errors[1])
