"""Choosing the parsers: by flag, from the chat template, or from a plugin."""

import re
from pathlib import Path

import pytest

from ferrule.core.errors import ConfigError, InvalidRequestError
from ferrule.core.hooks import hookimpl
from ferrule.core.plugins import Plugins
from ferrule.core.tool_format import TaggedArguments, ToolCallFormat
from ferrule.frontend import tool_formats as formats
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.options import TextOptions
from ferrule.frontend.tokenizer import Tokenizer
from tests.support.random_model import RandomModel
from tests.support.scripted_chat import ScriptedModel, named
from tests.support.tool_formats import (
    CALLS,
    TEMPLATES,
    TOOLS,
    check_round_trip,
    source_for,
    template,
    values_of,
    written,
)

UNKNOWN = template("<tool_call>{{ f.name }} takes {{ f.arguments }}</tool_call>")
# Like DeepSeek-V3's first, it shows no tools, and never reaches the part that writes calls.
ONLY_MARKERS = TEMPLATES[formats.DEEPSEEK_V3].replace("tools or", "").replace("m.tool_calls", "[]")
MANUAL = (Path(__file__).parents[3] / "docs/tools.md").read_text()


def config_of(text, vocabulary="", **options):
    return ParserConfig.of(Tokenizer(source_for(vocabulary), text), TextOptions(**options))


@pytest.mark.parametrize("tool_format", TEMPLATES, ids=lambda each: each.name)
def test_each_format_is_found_from_its_template_or_by_its_name(tool_format):
    assert config_of(TEMPLATES[tool_format]).tool_format == tool_format
    by_name = config_of(TEMPLATES[tool_format], tool_call_parser=tool_format.name)
    assert by_name.tool_format == tool_format


@pytest.mark.parametrize(
    ("text", "vocabulary", "parser", "expected"),
    [
        ("{{ messages[0].content }}", "", "auto", formats.HERMES),
        ("{{ xml_tools }}Use <tool_call></tool_call>", "", "auto", formats.HERMES),
        ("{{ tools }}Reply with <|tool_call|> and a list", "", "auto", formats.GRANITE),
        ("{{ tools }}", "<|tool_call_start|><|tool_call_end|>", "auto", formats.LFM2),
        ("{{ tools }}", "", "auto", None),
        (UNKNOWN, "", "auto", None),
        (ONLY_MARKERS, "", "auto", formats.DEEPSEEK_V3),
        (template("{{ f | tojson }}", "<tool_calls>[", ", ", "]"), "", "auto", formats.HUNYUAN),
        (UNKNOWN, "", "qwen3_xml", formats.QWEN_XML),
        (TEMPLATES[formats.MISTRAL], "[ARGS]", "auto", formats.NEWER_MISTRAL),
        (TEMPLATES[formats.GLM47], "", "glm45", formats.GLM47),
        (template('<tool_call> { "arguments": {{ f.arguments }} }'), "", "auto", formats.HERMES),
    ],
)
def test_templates_that_do_not_write_the_usual_call(text, vocabulary, parser, expected):
    assert config_of(text, vocabulary, tool_call_parser=parser).tool_format == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("{{ messages }}", {}, None),
        ("{{ messages }}</think>", {}, formats.THINK_TAGS),
        ("{{ messages }}<think>", {}, formats.THINK_TAGS),
        ("{{ messages }}</think>", {"reasoning_parser": "none"}, None),
        ("{{ messages }}[/THINK]", {}, formats.MISTRAL_THINK_TAGS),
        ("{{ messages }}<|end|>", {}, None),
        (TEMPLATES[formats.GEMMA4], {}, formats.GEMMA4_THINK_TAGS),
        (TEMPLATES[formats.HARMONY], {}, formats.HARMONY_THINK_TAGS),
        ("{{ messages }}", {"reasoning_parser": "kimi_k2"}, formats.THINK_TAGS),
        ("{{ messages }}", {"reasoning_parser": "openai_gptoss"}, formats.HARMONY_THINK_TAGS),
    ],
)
def test_the_reasoning_parser(text, options, expected):
    config = config_of(text, **options)
    assert (config.think_tags if config.has_reasoning else None) == expected


def test_an_unknown_format_is_refused_unless_the_call_is_forced():
    model = ScriptedModel(source_for(UNKNOWN), UNKNOWN)
    with pytest.raises(InvalidRequestError, match=r"does not know.*--tool-call-parser"):
        model.chat(tools=TOOLS)
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    assert values_of(model.reply(call, tools=TOOLS, tool_choice=named("now"))) == [("now", {})]


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_name_is_refused_with_the_known_ones(flag):
    with pytest.raises(ConfigError, match=r"choose from auto.*kimi_k2"):
        TextOptions(**{flag: "kimi"})


def test_the_manual_lists_every_name():
    names = {*formats.parser_names(formats.TOOL_FORMATS), *formats.REASONING_PARSERS}
    assert names - set(re.findall(r"`(\w+)`", MANUAL)) == set()


def test_the_manuals_plugin_adds_a_format(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(# acme_tools.py.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "acme_tools.py").write_text(example)
    (info := tmp_path / "acme_tools-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-tools\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ferrule]\nacme = acme_tools\n")
    monkeypatch.syspath_prepend(tmp_path)
    arguments = "{% for k, v in f.arguments.items() %}<arg {{ k }}>{{ raw(v) }}</arg>\n{% endfor %}"
    text = template("<call>{{ f.name }}\n" + arguments + "</call>")

    tokenizer, plugin_formats = Tokenizer(source_for(text), text), Plugins.discover().tool_formats()
    config = ParserConfig.of(tokenizer, TextOptions(), plugin_formats)
    assert config == ParserConfig.of(
        tokenizer, TextOptions(tool_call_parser="acme"), plugin_formats
    )
    model = ScriptedModel(tokenizer.source, text, parser_config=config)
    check_round_trip(model, written(model, CALLS), CALLS, step=50)
    forced = RandomModel(tokenizer.source, config).reply(0, tools=TOOLS, tool_choice=named("now"))
    assert values_of(forced) == [("now", {})]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ToolCallFormat("a", "<a>", "{name}{arguments}"), "a tuple"),
        (lambda: ToolCallFormat("a", "<a>", ("{arguments}{name}",)), "in that order"),
        (lambda: ToolCallFormat("a", "", ("{name}{arguments}",)), "start must be"),
        (lambda: TaggedArguments("{key}={value}"), "a tag on each side"),
    ],
)
def test_a_plugins_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_plugin_that_returns_no_format_is_disabled():
    class Plugin:
        @hookimpl
        def ferrule_register_tool_formats(self):
            return ["acme"]

    (plugins := Plugins()).add("acme", Plugin())
    assert plugins.tool_formats() == []
    assert "'acme' is not a ToolCallFormat" in plugins.errors["acme"]
