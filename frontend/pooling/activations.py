"""The functions that turn a reranker's or a classifier's logits into scores and probabilities."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Logits = NDArray[np.float64]


def _sigmoid(x: _Logits) -> _Logits:
    return np.exp(-np.logaddexp(0, -x))  # this form never overflows


def _softmax(x: _Logits) -> _Logits:
    weights: _Logits = np.exp(x - x.max())
    return weights / float(weights.sum())


ACTIVATIONS: Mapping[str, Callable[[_Logits], _Logits]] = {
    "identity": lambda x: x,
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


def classifier_activation(config: Mapping[str, Any], num_labels: int) -> str:
    """Names the function that transformers' text-classification pipeline applies to logits."""
    problem = config.get("problem_type")
    if problem == "regression":
        return "identity"
    return "sigmoid" if problem == "multi_label_classification" or num_labels == 1 else "softmax"
