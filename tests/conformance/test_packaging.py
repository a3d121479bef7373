"""The packaging tier catches each mistake in a plugin that is written to a file."""

import re
import sys
from importlib import import_module

import pytest

from ferrule.backends import sdk, sdk_models
from ferrule.conformance import run_conformance
from tests.conformance.faults import NAME, HostDevice, SoundBackend, plugins_with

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
    "none": (None, {"late": "from ferrule.backends import sdk_models"}),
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


class NoPack(sdk.Linear):
    name = "acme"

    def __call__(self, params, x):
        return x


class NoCapture(sdk.GraphCapturer):
    def estimate(self, keys, step_bytes):
        return 0


class NoMemory(HostDevice):
    memory = sdk.Device.memory


class NoForward(sdk_models.LlamaForCausalLM):
    architecture = "Qwen3ForCausalLM"
    forward = sdk.Model.forward


class NoCapturer(SoundBackend):
    def create_capturer(self, device):
        return NoCapture()


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (NoPack, "plugin faulty failed: .*NoPack does not implement pack"),
        (NoForward, "plugin faulty failed: .*NoForward does not implement forward"),
        (NoMemory, "NoMemory does not implement memory"),
        (NoCapturer, "NoCapture does not implement capture"),
    ],
)
def test_an_incomplete_class_is_named_with_no_traceback(part, named):
    only = "packaging.complete-classes"
    (failed,) = run_conformance(NAME, plugins=plugins_with(part), only=only).failures
    assert (failed.name, failed.failure.traceback) == (only, None)
    assert re.search(named, failed.failure.actual)


@pytest.mark.parametrize("only", ["packaging.complete-classes", "ops.add"])
def test_an_incomplete_op_for_another_plugins_device_is_not_passed_on_the_fallback(only):
    class Plugin:
        @sdk.hookimpl
        def ferrule_register_ops(self):
            return [NoPack]

    plugins = sdk.Plugins.discover()
    plugins.add("acme", Plugin())
    report = run_conformance("portable", plugins=plugins, profile="small", only=only)
    assert re.search(
        "plugin acme.*NoPack does not implement pack", report.failures[0].failure.actual
    )
