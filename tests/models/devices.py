"""The devices that model families are tested on, with small budgets for the slow ones."""

import pytest

_OPTIONS = {
    "cpu": {},
    "portable": {},
    "jax": {"max_num_seqs": 2, "backend_options": {"bucket_growth": 64}},
    "cuda-emulated": {"max_num_seqs": 2, "num_kv_blocks": 32},
}
QUICK_DEVICES = ["cpu", "portable"]
SLOW_DEVICES = ["jax", "cuda-emulated"]


def on_slow_devices(cases, in_ci):
    """Pairs each case with each slow device. The cases that are not `in_ci` are marked extended."""
    slow, extended = pytest.mark.slow, pytest.mark.extended
    return [
        pytest.param(case, device, marks=[slow] if case in in_ci else [slow, extended])
        for case in cases
        for device in SLOW_DEVICES
    ]


def options_for(device, tokens=32):
    """Returns float32 engine options for a device, with steps of at most `tokens` tokens."""
    budget = {"max_num_batched_tokens": tokens}
    return {"device": device, "dtype": "float32", **budget, **_OPTIONS[device]}
