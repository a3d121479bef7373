"""Checks real chat templates' tool calls: `.venv/bin/python -m ci.tool_formats FOLDER...`.

For each `.jinja` file it detects the format, has the template write some calls, and parses them
back at every split. llama.cpp's `models/templates`, vLLM's `examples` and TRL's
`trl/chat_templates` are such folders. The exit status is 1 if a call does not come back.
"""

import sys
from collections import Counter
from pathlib import Path

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.format_detection import written_call
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.options import TextOptions
from ferrule.frontend.tool_formats import HARMONY, LLAMA3
from tests.support.scripted_chat import ScriptedModel
from tests.support.tool_formats import CALLS, ESCAPES, check_round_trip, source_for, written

FAILED = "FAILED"


def check(template, seen):
    """Returns the template's format and the outcome. `seen` holds the texts already split."""
    model = ScriptedModel(source_for(template), template, 2**20)
    tool_format = ParserConfig.of(model.tokenizer, TextOptions()).tool_format
    if tool_format is None:
        return "unknown", "refused under auto"
    samples = [[call] for call in CALLS] if tool_format in (LLAMA3, HARMONY) else [CALLS]
    for calls in [*samples, ESCAPES]:
        try:
            text = written(model, calls)
        except InvalidRequestError:
            return tool_format.name, "the template fails"
        if text is None:
            return tool_format.name, "the template writes no calls"
        if calls is ESCAPES and tool_format.name == "lfm2" and "\\\\" not in text:
            return tool_format.name, "round trip, but the template does not escape backslashes"
        try:
            check_round_trip(model, text, calls, step=len(text) if text in seen else 1)
        except (AssertionError, ValueError):
            print(f"  {text!r}")
            return tool_format.name, FAILED
        seen.add(text)
    is_own = written_call(model.tokenizer) is not None
    return tool_format.name, "round trip" if is_own else "round trip, as text that Ferrule writes"


def main(*folders):
    outcomes, seen = Counter(), set()
    for path in sorted(path for folder in folders for path in Path(folder).glob("*.jinja")):
        name, outcome = check(path.read_text(encoding="utf-8"), seen)
        outcomes[outcome] += 1
        print(f"{path.stem:60} {name:14} {outcome}")
    print(*(f"{count:4} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    return FAILED in outcomes or not outcomes


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
