"""Tests the validation of engine options, sampling settings and request limits."""

import copy
import json
from math import inf, nan

import msgspec
import pytest
from pydantic import BaseModel, ValidationError

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.errors import ConfigError, InvalidRequestError
from ferrule.core.request import RequestLimits
from ferrule.core.sampling import SamplingParams
from tests.support.device_free import SPEC, device_free_config

LIMITS = RequestLimits(vocab_size=10, max_model_len=4, max_logprobs=2)
PARAMS = SamplingParams(logit_bias={3: -1.5}, stop="x", max_tokens=None, seed=2**64 - 1)

every_way_to_make_one = pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda valid, new: type(valid)(**dict(valid) | new), id="call"),
        pytest.param(lambda valid, new: valid.model_validate(dict(valid) | new), id="validate"),
        pytest.param(lambda valid, new: valid.model_copy(update=new), id="copy"),
        pytest.param(
            lambda valid, new: valid.model_validate_json(json.dumps(dict(valid) | new)), id="json"
        ),
    ],
)


@every_way_to_make_one
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model", ""),
        ("dtype", "int8"),
        ("max_model_len", 1),
        ("max_num_seqs", 0),
        ("block_size", 2.5),
        ("gpu_memory_utilization", nan),
        ("kv_cache_memory_bytes", 2**20),
        ("seed", 2**64),
        ("max_logprobs", 2**64),
        ("max_num_seq", 4),
        ("self", 1),
    ],
)
def test_a_bad_option_is_refused_by_name(make, field, value):
    with pytest.raises(ConfigError, match=f"^{field}: [^\n]+$"):
        make(EngineOptions(model="m", num_kv_blocks=4), {field: value})


@every_way_to_make_one
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", nan),
        ("temperature", inf),
        ("temperature", -1),
        ("top_p", -0.1),
        ("top_k", -2),
        ("repetition_penalty", 0),
        ("logit_bias", {1: nan}),
        ("logit_bias", {"one": 1}),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("stop", [""]),
        ("seed", 2**64),
        ("n", 0),
        ("temprature", 1),
        ("self", 1),
    ],
)
def test_a_bad_sampling_setting_is_refused_by_name(make, field, value):
    with pytest.raises(InvalidRequestError, match=f"^{field}: [^\n]+$") as caught:
        make(SamplingParams(), {field: value})
    assert caught.value.field == field


def test_a_stop_string_with_a_lone_surrogate_is_refused():
    with pytest.raises(InvalidRequestError, match=r"^stop: "):
        SamplingParams(stop="\ud800")


@pytest.mark.parametrize("text", ["{", "[]"])
def test_json_that_is_no_object_is_refused_in_one_line(text):
    with pytest.raises(InvalidRequestError, match=r"^\w[^\n]+$"):
        SamplingParams.model_validate_json(text)


def test_as_a_field_of_another_model_the_refusal_is_pydantics():
    class Body(BaseModel):
        params: SamplingParams

    assert Body(params={"top_k": 3}).params == SamplingParams(top_k=3)
    with pytest.raises(ValidationError, match="top_k"):
        Body(params={"top_k": -3})


@pytest.mark.parametrize(
    "model",
    [
        PARAMS,
        device_free_config(
            spec=SPEC.model_copy(update={"config": {"time_step_limit": [0.0, inf]}}),
            backend_options={"threads": 2},
        ),
    ],
)
def test_copies_and_round_trips_are_equal(model):
    packed = msgspec.msgpack.encode(model.model_dump())
    assert model.model_validate(msgspec.msgpack.decode(packed)) == model
    assert model.model_validate_json(model.model_dump_json()) == model
    assert model.model_validate(model) == model.model_copy() == copy.deepcopy(model) == model


def test_an_updated_copy_is_normalised_and_remembers_what_was_chosen():
    updated = PARAMS.model_copy(update={"stop": "y"})
    assert (updated.stop, updated.logit_bias, PARAMS.stop) == (("y",), {3: -1.5}, ("x",))
    assert updated.model_fields_set == PARAMS.model_fields_set


@pytest.mark.parametrize(("model", "field"), [(PARAMS, "seed"), (device_free_config(), "seed")])
def test_settings_are_frozen(model, field):
    with pytest.raises(ValidationError, match="frozen"):
        setattr(model, field, 1)


def test_a_config_needs_its_spec():
    with pytest.raises(ConfigError, match=r"^spec: "):
        EngineConfig(model="m")


@pytest.mark.parametrize(
    ("given", "meant"), [("half", "float16"), ("float", "float32"), ("torch.bfloat16", "bfloat16")]
)
def test_dtype_aliases(given, meant):
    assert EngineOptions(model="m", dtype=given).dtype == meant


def test_no_stops_may_be_given_as_none():
    assert SamplingParams(stop=None, stop_token_ids=None) == SamplingParams()


def test_what_counts_as_greedy():
    assert SamplingParams(temperature=1e-40).is_greedy
    assert SamplingParams(top_k=1).is_greedy
    assert not SamplingParams(temperature=1e-4).is_greedy


@pytest.mark.parametrize("penalty", ["presence", "frequency", "repetition"])
def test_each_penalty_counts_as_one(penalty):
    assert SamplingParams(**{f"{penalty}_penalty": 0.5}).has_penalties
    assert not SamplingParams().has_penalties


@pytest.mark.parametrize(
    ("prompt", "settings", "field"),
    [
        ([], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([10], {}, "prompt"),
        ([1.0], {}, "prompt"),
        ([True], {}, "prompt"),
        ([1] * 4, {}, "prompt"),
        ([1] * 5, {"max_tokens": 0}, "prompt"),
        ([1], {"logit_bias": {-1: 1}}, "logit_bias"),
        ([1], {"stop_token_ids": [10]}, "stop_token_ids"),
        ([1], {"logprobs": 3}, "logprobs"),
        ([1], {"prompt_logprobs": 3}, "prompt_logprobs"),
    ],
)
def test_a_request_over_a_limit_is_refused_by_name(prompt, settings, field):
    with pytest.raises(InvalidRequestError, match=f"^{field}: |length is 4 tokens") as caught:
        LIMITS.check(prompt, SamplingParams(**settings))
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [([0, 9, 1], {"max_tokens": 99, "logprobs": 2}), ([1] * 4, {"max_tokens": 0})],
)
def test_a_request_at_the_limits_is_accepted(prompt, settings):
    assert LIMITS.check(prompt, SamplingParams(**settings)) is None
