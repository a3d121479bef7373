"""The plugin API is documented, and matches its snapshot."""

import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

from ferrule.backends import sdk_models
from tests.plugins.surface import (
    EXPORTS,
    HOOKS,
    LAYERS_SNAPSHOT,
    REFRESH,
    STABLE_MEMBERS,
    breaks,
    layers_surface,
    members,
    read_snapshot,
    surface,
)

MANUAL = (Path(__file__).parents[2] / "docs/contract.md").read_text()
LAYERS_MANUAL = (Path(__file__).parents[2] / "docs/layers.md").read_text()
DESCRIBED_ELSEWHERE = {
    *("EngineConfig", "Plugins", "SamplingParams"),
    *("LiteralArguments", "TaggedArguments", "ToolCallFormat"),
}
"""Classes of flags, request fields, discovery and tool formats, which other pages document."""


def code_words(text):
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    return {word for code in re.findall(r"`([^`]+)`", prose) for word in re.findall(r"\w+", code)}


def test_every_hook_and_exported_name_is_documented():
    assert len(HOOKS) >= 5
    assert {*HOOKS, *EXPORTS} - code_words(MANUAL) == set(), "add these to docs/contract.md"


def test_every_member_is_documented_in_a_section_that_names_its_class():
    sections = list(map(code_words, MANUAL.split("\n## ")))
    missing = [
        f"{name}.{member}"
        for name, module in EXPORTS.items()
        if inspect.isclass(cls := getattr(module, name)) and name not in DESCRIBED_ELSEWHERE
        for member in members(cls, EXPORTS)
        if not member.startswith("_") and not any({name, member} <= words for words in sections)
    ]
    assert missing == [], "add these to docs/contract.md"


def test_the_manual_names_no_class_or_hook_that_is_gone():
    named = {word for word in code_words(MANUAL) if re.match(r"[A-Z]+[a-z]|ferrule_reg", word)}
    known = {*HOOKS, *EXPORTS, *sdk_models.__all__}
    assert named - known <= {"False", "MemoryError", "None", "Options", "True"}


def test_nothing_that_a_plugin_relies_on_has_changed():
    advice = f"These break plugins. If that is meant, see docs/contract.md and run: {REFRESH}"
    assert breaks(read_snapshot(), surface()) == [], advice
    assert breaks(read_snapshot(LAYERS_SNAPSHOT), layers_surface()) == [], advice


def test_the_layers_names_and_stable_members_are_documented_and_in_their_snapshot():
    sections, snapshot = (
        list(map(code_words, LAYERS_MANUAL.split("\n## "))),
        read_snapshot(LAYERS_SNAPSHOT),
    )
    assert set(sdk_models.__all__) - code_words(LAYERS_MANUAL) == set(), "see docs/layers.md"
    assert set(sdk_models.__all__) - snapshot.keys() == set(), REFRESH
    for name, stable in STABLE_MEMBERS.items():
        for member in set(stable.split()) - {"__init__"}:
            assert any({name, member} <= words for words in sections), f"{name}.{member}"
            keys = {f"{name}.{member}{suffix}" for suffix in ("", "()", " default")}
            assert keys & snapshot.keys(), f"{name}.{member}"


SAMPLE = """
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

Kind = Literal["a"]
ORDER = 100

def pad(array: list, fill: int = 0) -> list: ...

@dataclass
class Spec:
    size: int
    eps: float = 0.1
    # field

class Base(ABC):
    @abstractmethod
    def run(self, x: int) -> int: ...
    def close(self) -> None: ...
    # member

class Child(Base): ...
"""


@pytest.fixture
def breaks_of(tmp_path, monkeypatch):
    def surface_of(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, name, None)  # so that it is forgotten afterwards
        del sys.modules[name]
        module = import_module(name)
        defined = re.findall(r"^(?:def |class )?(\w+)(?:[(:]| =)", source, re.M)
        facts = surface(dict.fromkeys(defined, module))
        return {key: value.replace(f"in {name}", "") for key, value in facts.items()}

    def compare(old, new):
        assert old in SAMPLE
        return breaks(surface_of("before", SAMPLE), surface_of("after", SAMPLE.replace(old, new)))

    return compare


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("def pad", "def fill", "pad is gone"),
        ("array: list", "values: list", "pad(array) is gone"),
        ("fill: int = 0", "fill: int", "pad() demands fill"),
        ("fill: int = 0", "fill: int = 1", "pad(fill) default was `0` and is `1`"),
        ("fill: int = 0", "*, fill: int = 0", "pad(fill) position is gone"),
        ("-> list", "-> tuple", "pad() returns was `list` and is `tuple`"),
        ('["a"]', '["b"]', "Kind value allows 'a' is gone"),
        ("100", "200", "ORDER value was `100` and is `200`"),
        ("size: int", "size: int\n    rank: int", "Spec demands rank"),
        ("size: int", "size: int\n    rank: int = 0", "Spec.eps position was `1` and is `2`"),
        ("x: int", "x: int, y: int = 0", "Base.run() demands y"),
        ("    def close", "    @abstractmethod\n    def close", "Base demands close"),
        (
            "    def close",
            "    @property\n    def close",
            "Base.close() was `def` and is `property`",
        ),
        ("# member", "name: ClassVar[str]", "Base demands name"),
        ("Child(Base)", "Child", "Child extends Base is gone"),
    ],
)
def test_a_breaking_change_is_caught(breaks_of, old, new, complaint):
    assert complaint in breaks_of(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "ORDER = 100",
            "ORDER = 100\nclass New(ABC):\n    @abstractmethod\n    def run(self): ...",
        ),
        ("fill: int = 0", "fill: int = 0, *, copy: bool = False"),
        ('["a"]', '["b", "a"]'),
        ("# field", "bias: bool = False"),
        ("# member", "def describe(self, topic: str) -> str: ..."),
        ("# member", "composite: ClassVar[bool] = False"),
        ("    @abstractmethod\n", ""),
    ],
)
def test_an_addition_is_let_through(breaks_of, old, new):
    assert breaks_of(old, new) == []
