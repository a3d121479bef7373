"""Checks real chat templates on a tool loop: `.venv/bin/python -m ci.chat_templates FOLDER...`.

For each `.jinja` file it renders an agent's ten turns, with reasoning on and off, and says how
much of each prompt the next one repeats. `ci/tool_formats.py` names such folders. The exit status
is 1 if a message is lost or moved.
"""

import json
import re
import sys
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import turn
from tests.support.scripted_chat import ScriptedModel
from tests.support.tool_formats import TOOLS, source_for

FAILED = "FAILED"
END_LENGTH = 64
"""The characters at a prompt's end that count as its generation prompt."""


def step(number, reasons, num_calls=1, content=""):
    """Returns a reply with calls, and their results. Words that must show end in `_N`."""
    reply, results = turn("assistant", content) | {"tool_calls": []}, []
    for name in (f"{number}{index}" for index in range(num_calls)):
        function = {"name": "save_note", "arguments": json.dumps({"text": f"Note_{name}"})}
        reply["tool_calls"].append({"id": f"toolu{name}", "type": "function", "function": function})
        results.append(turn("tool", f"Said_1{name}") | {"tool_call_id": f"toolu{name}"})
    return [reply | {"reasoning_content": "Hm." * reasons}, *results]


def conversations(reasons):
    """Returns the messages of each request of the loop, and last those of a second question."""
    opening = [turn("system", "Rule_1"), turn("developer", "Rule_2")]
    opening += [turn("user", "Said_1"), turn("user", "Said_2")]
    steps = [step(n, reasons, 1 + (n == 2), "So." * (n == 3)) for n in range(1, 10)]
    steps[3].append(turn("system", "Said_3"))
    steps[5].append(turn("developer", "Said_4"))
    sequel = [turn("assistant", "Said_5"), turn("system", "Said_6"), turn("user", "Said_7")]
    return list(accumulate([*steps, sequel], initial=opening))


def is_whole(prompt, messages):
    words = re.findall(r"[A-Z][a-z]+_\d+", json.dumps(messages))
    found = [re.search(rf"{word}(?!\d)", prompt) for word in words]
    places = [match.start() for match in found if match and match[0].startswith("Said")]
    return all(found) and places == sorted(places) and "save_note" in prompt


def check(template):
    model = ScriptedModel(source_for(template), template, 2**20)
    fields = {"tools": TOOLS, "tool_choice": "none"}  # the prompt is the same as with `auto`
    reasons = model.chat(reasoning_effort="high", **fields).structure.reasoning != "never"
    repeats = {}
    for effort in ("high", "none"):
        requests = conversations(reasons and effort == "high")
        fields["reasoning_effort"] = effort
        prompts = [model.chat(messages=each, **fields).prompts[0].text for each in requests]
        if not all(map(is_whole, prompts, requests)):
            return FAILED
        pairs = list(pairwise(prompts[:-1]))
        if not all(later.startswith(earlier[:-END_LENGTH]) for earlier, later in pairs):
            return "rewrites earlier turns"
        repeats[effort] = all(later.startswith(earlier) for earlier, later in pairs)
    if not repeats["high"]:
        return "repeats all but the generation prompt"
    return "repeats all" if repeats["none"] else "repeats all, but not with reasoning turned off"


def main(*folders):
    outcomes = []
    for folder in folders:
        for path in sorted(Path(folder).glob("*.jinja")):
            try:
                outcome = check(path.read_text(encoding="utf-8"))
            except InvalidRequestError as error:
                outcome = f"the template fails: {error}"
            print(f"{path.stem:60} {outcome}")
            outcomes.append(outcome.partition(":")[0])
    for outcome, count in Counter(outcomes).most_common():
        print(f"{count:4} {outcome}")
    return FAILED in outcomes or not outcomes


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
