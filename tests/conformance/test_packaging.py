"""The packaging tier catches each mistake in a plugin that is written to a file."""

import sys
from importlib import import_module

import pytest

from ferrule.backends import sdk
from ferrule.conformance import run_conformance

pytestmark = pytest.mark.slow

PLUGIN = """
from ferrule.backends import sdk
{top}

class Acme(sdk.RunnerBackend):
    name = "acme"
    contract_version = {version}
    runtime = "wave"

    @classmethod
    def probe(cls):
        return sdk.Probe(True, "")

    def create_device(self, rank):
        from ferrule.backends.sdk_torch import TorchDevice
        {late}
        return TorchDevice("cpu")

@sdk.hookimpl
def ferrule_register_backends():
    return [Acme]
"""
MISTAKES = {
    "none": (None, {}),
    "version by name": ("contract-version", {"version": "sdk.CONTRACT_VERSION"}),
    "runtime at the top": ("light-discovery", {"top": "import wave"}),
    "internal import": ("sdk-only", {"late": "from ferrule.core import scheduler"}),
    "patch on import": ("no-patches", {"top": "sdk.bucket_sizes = list"}),
    "patch on start": ("no-patches", {"late": "sdk.bucket_sizes = lambda most: [most]"}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_fails_its_own_check(mistake, tmp_path, monkeypatch):
    check, changes = MISTAKES[mistake]
    source = PLUGIN.format(**{"top": "", "late": "", "version": 1} | changes)
    (tmp_path / "acme_plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sdk, "bucket_sizes", sdk.bucket_sizes)  # to undo the plugin's patch
    plugins = sdk.Plugins.discover()
    try:
        plugins.add("acme", import_module("acme_plugin"))
        report = run_conformance("acme", plugins=plugins, only="packaging")
    finally:
        del sys.modules["acme_plugin"]
    expected = [f"packaging.{check}"] if check else []
    assert [result.name for result in report.failures] == expected, report.summary()
