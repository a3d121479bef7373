"""Which plugin's class runs an architecture on which device."""

import pytest

from ferrule.core.errors import BackendError, ModelError
from tests.core.test_plugins import device, fail, model, plugin_with, plugins_of
from tests.support.device_free import device_free_config

Cpu, Npu = device("cpu"), device("npu")
CPU, NPU = Cpu(device_free_config()), Npu(device_free_config())
Plain, Kept, First, Second = map(model, ["Plain", "Kept", "First", "Second"])


def everywhere(cls, *backends):
    return plugin_with(*backends, models=lambda: {"Net": cls})


def on_npu(cls, *backends, name="Net"):
    return plugin_with(
        *backends, models=lambda backend: {name: cls} if isinstance(backend, Npu) else None
    )


def with_built_ins(**named):
    built_in = plugin_with(Cpu, models=lambda: {"Net": Plain, "Other": Kept})
    return plugins_of(**{"ferrule:models": built_in}, **named)


def test_a_hook_with_no_argument_replaces_a_model_on_every_device():
    plugins = with_built_ins(acme=everywhere(First, Npu))
    assert [plugins.model("Net", backend) for backend in (CPU, NPU, None)] == [First] * 3
    assert plugins.model("Other") is Kept
    assert not plugins.has_device_models


def test_a_hook_that_takes_the_backend_says_on_which(caplog):
    plugins = with_built_ins(acme=on_npu(First, Npu))
    assert [plugins.model("Net", backend) for backend in (CPU, NPU, None)] == [Plain, First, Plain]
    assert plugins.describe_model("Net", CPU) == {}
    (line,) = plugins.describe_model("Net", NPU).values()
    assert line.endswith("First of plugin acme, in place of the built-in one")
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("a", "b", "winner", "order"),
    [
        (everywhere(First, Npu), everywhere(Second), Second, "b, a"),
        (on_npu(First), everywhere(Second, Npu), First, "a, b"),
        (on_npu(First, Npu), on_npu(Second), First, "a, b"),
        (on_npu(First), on_npu(Second), Second, "b, a"),
    ],
)
def test_two_claims_have_one_winner_and_one_warning(a, b, winner, order, caplog):
    plugins = with_built_ins(a=a, b=b)
    assert plugins.model("Net", NPU) is plugins.model("Net", NPU) is winner
    assert caplog.messages == [f"plugins {order} each offer Net; the first is used"]


def test_an_architecture_of_another_device_is_refused_with_that_device():
    driverless = device("gpu", __init__=fail)
    plugins = with_built_ins(acme=on_npu(First, Npu, driverless, name="New"))
    with pytest.raises(
        ModelError, match="'New' is not supported on device 'cpu', only with --device npu;"
    ):
        plugins.model("New", CPU)
    with pytest.raises(ModelError, match=r"'Unheard' is not supported; these are: Net, Other$"):
        plugins.model("Unheard", CPU)
    assert plugins.errors == {}


def test_a_device_whose_own_model_fails_does_not_run_the_built_in_one():
    hook = plugin_with(Npu, models=lambda backend: fail() if backend is NPU else None)
    plugins = with_built_ins(acme=hook)
    assert plugins.model("Net", CPU) is Plain
    with pytest.raises(BackendError, match=r"plugin acme failed.*no driver"):
        plugins.model("Net", NPU)
