"""Tests plugin discovery, the choice of a backend, and the isolation of a failed plugin."""

import sys
from importlib.metadata import PathDistribution
from types import SimpleNamespace

import pytest

from ferrule.core.contract.backend import Backend, Probe
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Add
from ferrule.core.contract.warmup import WarmupTask
from ferrule.core.errors import BackendError, ModelError
from ferrule.core.hooks import hookimpl
from ferrule.core.plugins import Plugins
from tests.support.device_free import BackendPlugin, DeviceFreeBackend, device_free_config

PLUGIN_SOURCE = """
from tests.core.test_plugins import BackendPlugin, device
plugin = BackendPlugin(device({!r}))
"""


def device(name, **attributes):
    return type("Device", (DeviceFreeBackend,), {"name": name, **attributes})


def model(name):
    return type(name, (Model,), dict.fromkeys(Model.__abstractmethods__, fail))


def op(name):
    return type("Op", (Add,), {"name": name, "__call__": fail})


def fail(*_):
    raise OSError("no driver")


def plugins_of(**named):
    plugins = Plugins()
    for name, plugin in named.items():
        plugins.add(name, plugin)
    return plugins


def plugin_with(*backends, **hooks):
    plugin = BackendPlugin(*backends)
    for kind, function in hooks.items():
        setattr(plugin, f"ferrule_register_{kind}", hookimpl(function))
    return plugin


def names(plugins):
    return [entry.name for entry in plugins.devices()]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a distribution with one entry point. Discovery sees only those made here."""
    points = []

    def make(distribution, source):
        module = f"{tmp_path.name}_{distribution}"
        (tmp_path / f"{module}.py").write_text(source)
        metadata = tmp_path / f"{distribution}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {distribution}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[ferrule]\nmain = {module}:plugin\n")
        points.extend(PathDistribution(metadata).entry_points)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("ferrule.core.plugins.entry_points", lambda group: points)
    yield make
    for point in points:
        sys.modules.pop(point.module, None)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import missing_driver", "ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no driver')", "SystemExit: no driver"),
        ("", "AttributeError"),
    ],
)
def test_a_plugin_that_cannot_be_imported_does_not_stop_the_others(install, source, error):
    install("broken", source)
    install("sound", PLUGIN_SOURCE.format("npu"))
    plugins = Plugins.discover()
    assert [(entry.name, entry.plugin) for entry in plugins.devices()] == [("npu", "sound:main")]
    assert plugins.errors["broken:main"].startswith(error)


def test_a_built_in_device_keeps_its_name(install):
    install("acme", PLUGIN_SOURCE.format("cpu"))
    install("ferrule", PLUGIN_SOURCE.format("cpu"))
    plugins = Plugins.discover()
    assert [entry.plugin for entry in plugins.devices()] == ["ferrule:main"]
    assert "'cpu' is taken" in plugins.errors["acme:main"]


@pytest.mark.parametrize(
    ("plugin", "error"),
    [
        (BackendPlugin(device("fine"), device("cpu")), "'cpu' is taken"),
        (BackendPlugin(device("auto")), "'auto' is taken"),
        (BackendPlugin(device("twin"), device("twin")), "'twin' is taken"),
        (BackendPlugin(device("old", contract_version=0)), "contract version 0"),
        (BackendPlugin(device("half", probe=vars(Backend)["probe"])), "does not implement probe"),
        (BackendPlugin(SimpleNamespace(name="odd", contract_version=1)), "not a subclass"),
        (plugin_with(backends=lambda: fail()), "no driver"),
        (
            SimpleNamespace(ferrule_register_backends=hookimpl(lambda: [device("odd")])),
            "unhashable",
        ),
        (plugin_with(device("fine"), opps=lambda backend: ()), "ferrule_register_opps"),
        (plugin_with(device("fine"), ops=lambda gpu: ()), "gpu"),
    ],
)
def test_a_faulty_plugin_is_set_aside_whole(plugin, error):
    plugins = plugins_of(
        first=BackendPlugin(device("cpu")), faulty=plugin, last=BackendPlugin(device("npu"))
    )
    assert names(plugins) == ["cpu", "npu"]
    assert list(plugins.errors) == ["faulty"]
    assert error in plugins.errors["faulty"]


def test_a_second_plugin_of_the_same_name_leaves_the_first_working(caplog):
    plugins = plugins_of(acme=plugin_with(models=lambda: {"Net": model("First")}))
    plugins.add("acme", plugin_with(models=lambda: {"Net": model("Second")}))
    assert plugins.model("Net").__name__ == "First"
    assert "a second plugin named acme" in caplog.text


def test_an_unknown_name_lists_the_known_ones_and_the_broken_plugins():
    plugins = plugins_of(
        sound=plugin_with(device("cpu"), models=lambda: {"Net": model("Net")}),
        acme=plugin_with(backends=lambda: fail()),
    )
    with pytest.raises(BackendError, match=r"'npu'; choose from auto, cpu.*acme.*no driver"):
        plugins.choose_backend("npu")
    with pytest.raises(ModelError, match=r"'Acme' is not supported.*Net.*acme.*no driver"):
        plugins.model("Acme")


@pytest.mark.parametrize("probe", [fail, lambda: Probe(available=False, detail="no driver")])
def test_a_device_that_is_not_there_is_refused_and_passed_over_by_auto(probe):
    backends = [
        device("slow", auto_priority=1),
        device("cpu", auto_priority=10),
        device("npu", auto_priority=20, probe=probe),
    ]
    plugins = plugins_of(all=BackendPlugin(*backends))
    assert [entry.probe.available for entry in plugins.devices()] == [True, True, False]
    assert plugins.choose_backend("auto").name == "cpu"
    with pytest.raises(BackendError, match=r"'npu' cannot be used here: .*no driver"):
        plugins.choose_backend("npu")


def test_auto_never_takes_a_device_of_priority_zero():
    with pytest.raises(BackendError, match="no device can be used"):
        plugins_of(only=BackendPlugin(device("manual"))).choose_backend("auto")


def test_choosing_a_device_by_name_probes_no_other():
    probed = []
    other = device("npu", auto_priority=20, probe=lambda: probed.append("npu"))
    plugins = plugins_of(all=BackendPlugin(other, device("cpu")))
    assert plugins.choose_backend("cpu").name == "cpu"
    assert probed == []


def test_answers_are_gathered_from_every_plugin_that_works():
    def breaks_midway(backend):
        yield op("half")
        fail()

    task = WarmupTask("task", fail)
    plugins = plugins_of(
        own=plugin_with(DeviceFreeBackend, ops=lambda backend: [op(backend.name)]),
        broken=plugin_with(device("npu"), ops=breaks_midway, warmup=lambda backend: [task]),
        silent=plugin_with(ops=lambda backend: None),
        extra=plugin_with(attention=lambda backend: [op("paged")], warmup=lambda backend: [task]),
    )
    backend = DeviceFreeBackend(device_free_config())
    assert [each.name for each in plugins.ops(backend)] == ["device-free", "paged"]
    assert plugins.warmup_tasks(backend) == [task]
    assert list(plugins.errors) == ["broken"]
    with pytest.raises(BackendError, match="no driver"):
        plugins.choose_backend("npu")


@pytest.mark.parametrize("hooks", [{"ops": lambda backend: fail()}, {"models": lambda: fail()}])
def test_a_device_whose_own_plugin_fails_does_not_run_on_fallbacks(hooks):
    plugins = plugins_of(
        fallback=plugin_with(
            ops=lambda backend: [op("plain")], models=lambda: {"Net": model("Net")}
        ),
        own=plugin_with(DeviceFreeBackend, **hooks),
    )
    backend = plugins.choose_backend("device-free")(device_free_config())
    plugins.model("Net")
    with pytest.raises(BackendError, match=r"plugin own failed.*no driver"):
        plugins.ops(backend)
