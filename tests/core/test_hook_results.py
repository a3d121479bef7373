"""A class that lacks a method or a name is reported with its plugin, as is a wrong result."""

from types import SimpleNamespace

import pytest

from ferrule.backends import sdk
from ferrule.core.errors import InterfaceError
from tests.core.test_plugins import device, fail, model, op, plugin_with, plugins_of
from tests.support.device_free import DeviceFreeBackend, device_free_config


class NoPack(sdk.Linear):
    name = "acme"
    __call__ = fail


class Nameless(sdk.Add):
    __call__ = fail


class Kindless(sdk.Op):
    name = "acme"


class NoCache(sdk.UnfusedAttention):
    attend = fail


class OneSize(NoCache):
    name, block_sizes = "acme", 16
    allocate = bytes_per_block = fail


class NoForward(sdk.Model):
    __init__ = load = fail


INSTANCE = op("acme")(None, SimpleNamespace(device=None, precision=None))
HERE = f"class {__name__}"


@pytest.mark.parametrize(
    ("hook", "result", "message"),
    [
        ("ops", [op("fine"), NoPack], f"{HERE}.NoPack does not implement pack"),
        ("ops", [Nameless], f"{HERE}.Nameless does not set name"),
        ("ops", [Kindless], f"{HERE}.Kindless does not set kind"),
        ("ops", [INSTANCE], r"an instance of \S+Op; return the class itself"),
        ("ops", [NoForward], f"{HERE}.NoForward is not a subclass of Op"),
        ("ops", ["linear"], "'linear' is not a subclass of Op"),
        ("ops", NoPack, f"{HERE}.NoPack, not a list"),
        (
            "attention",
            [NoCache],
            "NoCache does not implement allocate, bytes_per_block, or set name",
        ),
        ("attention", [OneSize], "OneSize must set block_sizes to a tuple or a range"),
        ("warmup", [fail], "function fail .* is not a WarmupTask"),
        ("models", {"Net": NoForward}, f"{HERE}.NoForward does not implement forward"),
        ("models", {"Net": NoPack}, "NoPack is not a subclass of Model"),
        ("models", [NoForward], "not a dict of classes"),
    ],
)
def test_the_devices_own_plugin_stops_start_up_and_is_named(hook, result, message):
    plugins = plugins_of(
        fallback=plugin_with(ops=lambda: [op("plain")], models=lambda: {"Net": model("Net")}),
        acme=plugin_with(DeviceFreeBackend, **{hook: lambda backend: result}),
    )
    backend = DeviceFreeBackend(device_free_config())
    with pytest.raises(
        InterfaceError, match=f"plugin acme failed: in ferrule_register_{hook}, .*{message}$"
    ):
        plugins.model("Net", backend), plugins.ops(backend), plugins.warmup_tasks(backend)


def test_another_plugin_is_disabled_with_a_warning_unless_its_attention_was_asked_for(caplog):
    def ops_for(**options):
        own = plugin_with(DeviceFreeBackend, ops=lambda: [op("own")])
        plugins = plugins_of(own=own, acme=plugin_with(attention=lambda: [NoCache]))
        return plugins.ops(DeviceFreeBackend(device_free_config(**options)))

    assert [each.name for each in ops_for()] == ["own"]
    assert "plugin acme is not used" in caplog.text
    assert "NoCache does not implement allocate" in caplog.text
    with pytest.raises(InterfaceError, match=r"plugin acme failed.*NoCache does not implement"):
        ops_for(attention_backend="acme")


def test_an_unfinished_base_of_a_listed_op_is_left_out():
    whole = type("Whole", (NoPack,), {"pack": fail})
    plugins = plugins_of(acme=plugin_with(DeviceFreeBackend, ops=lambda: [NoPack, whole]))
    assert plugins.ops(DeviceFreeBackend(device_free_config())) == [whole]


def test_listing_the_devices_finds_a_faulty_model_and_a_nameless_backend():
    nameless = type("Acme", (sdk.Backend,), {"probe": fail, "create_executor": fail})
    plugins = plugins_of(
        a=plugin_with(device("npu"), models=lambda: {"Net": NoForward}), b=plugin_with(nameless)
    )
    assert [entry.probe.available for entry in plugins.devices()] == [False]
    assert plugins.errors["a"].endswith("NoForward does not implement forward")
    assert plugins.errors["b"].endswith("Acme does not set name, contract_version")


@pytest.mark.parametrize(
    "base",
    [
        sdk.Collectives,
        sdk.Device,
        sdk.Executor,
        sdk.Graph,
        sdk.GraphCapturer,
    ],
)
def test_an_object_that_a_plugin_creates_names_what_it_lacks(base):
    missing, *present = base.__abstractmethods__
    members = {"__module__": "ferrule_jax.acme", "__init__": lambda self, size: None}
    half = type("Half", (base,), members | dict.fromkeys(present, fail))
    named = f"plugin ferrule-jax:jax: class ferrule_jax.acme.Half does not implement {missing}$"
    with pytest.raises(InterfaceError, match=named):
        half(1)
    assert isinstance(type("Whole", (half,), {missing: fail})(1), base)
