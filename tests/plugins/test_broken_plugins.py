"""An installed plugin that is broken is reported by name, and other devices keep working."""

import re

import pytest

from ferrule.core.plugins import Plugins
from ferrule.new_backend import write_backend
from tests.plugins.installing import pip_install, run_ferrule
from tests.support.engines import generate, greedy, open_engine

pytestmark = pytest.mark.slow

FAULTS = {
    "driverless": ("from typing import Any", "import acme_driver"),
    "squatter": ('name = "squatter"', 'name = "cpu"'),
    "futuristic": ("contract_version = 1", "contract_version = 99"),
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("broken")
    projects = {name: write_backend(name, root / name, Plugins()) for name in [*FAULTS, "sound"]}
    for name, (sound, faulty) in FAULTS.items():
        path = projects[name] / "src" / f"ferrule_{name}" / "backend.py"
        path.write_text(path.read_text().replace(sound, faulty))
    return pip_install(root / "site", *projects.values())


def test_devices_names_each_distribution_and_its_fault(installed):
    done = run_ferrule(installed, "devices")
    rows = {" ".join(row.split()) for row in done.stdout.splitlines()}
    assert done.returncode == 0
    assert {row.removeprefix("- broken ") for row in rows if " broken " in row} == {
        "ferrule-driverless:driverless ModuleNotFoundError: No module named 'acme_driver'",
        "ferrule-squatter:squatter BackendError: the device name 'cpu' is taken",
        "ferrule-futuristic:futuristic BackendError: device 'futuristic' is written for contract "
        "version 99, and this Ferrule has version 1",
    }
    ready = {tuple(row.split()[:3]) for row in rows}
    assert {("cpu", "ready", "ferrule:cpu"), ("sound", "ready", "ferrule-sound:sound")} <= ready


def test_asking_for_a_broken_device_gives_the_reason(installed, tmp_path):
    done = run_ferrule(installed, "bench", tmp_path, "--device", "driverless")
    assert done.returncode == 1
    assert re.search(r"error: unknown device .*ferrule-driverless.*acme_driver", done.stderr)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("device", ["cpu", "sound"])
def test_the_other_devices_keep_working(installed, tiny_llama, device, monkeypatch, caplog):
    monkeypatch.syspath_prepend(installed)
    with open_engine(tiny_llama, device=device) as engine:
        assert len(generate(engine, [[5, 6, 7]], greedy(4))[0].token_ids) == 4
        assert "squatter" not in engine.executor.describe()["ops"]
    assert all(f"plugin ferrule-{name}:{name} is not used" in caplog.text for name in FAULTS)
