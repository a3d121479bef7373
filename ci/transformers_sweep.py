"""Serves every causal architecture of transformers with `--model-impl transformers`.

Each gets a tiny seeded checkpoint, and must match transformers' eager forward pass or be refused.

    PYTHONPATH=. .venv/bin/python ci/transformers_sweep.py [--write] [--results FILE] [TYPE ...]

With no model types it runs all, and checks the list in docs/transformers.md, or with --write
rewrites it. With --results it keeps each outcome in that file, and resumes from it. A model type
that is named is run again.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("TRITON_INTERPRET", "1")  # for cuda-emulated
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import transformers

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ModelError
from ferrule.core.plugins import Plugins
from ferrule.frontend.checkpoint.files import one_line
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.models.devices import options_for
from tests.support.any_architecture import (
    MODEL_TYPES,
    TOLERANCE,
    largest_error,
    save_default_config,
    save_seeded,
)
from tests.support.engines import open_engine

PAGE = Path(__file__).parents[1] / "docs" / "transformers.md"
LIST = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)", re.S)
SECONDS_EACH = 120
MIN_MATCHES = 60
CRASH = "the model's code fails"
PLAIN_CRASH = f"{CRASH} when it is given text alone"


class OutOfTime(BaseException):
    """A model took too long. Being no `Exception`, it cannot be taken for a refusal."""


def out_of_time(*_):
    raise OutOfTime(f"it took over {SECONDS_EACH} s")


def run(model_type, device, plugins):
    """Returns one of matches, refused, unbuilt and WRONG, and the detail."""
    options = options_for(device) | {"model_impl": "transformers", "num_kv_blocks": 64}
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_seeded(folder, model_type)
        except Exception as error:
            with suppress(Exception):  # it may be refused at its full size
                reason = refusal(save_default_config(folder, model_type), options, plugins)
                if reason and not reason.startswith(CRASH):
                    return "refused", reason
            return "unbuilt", one_line(error)
        if reason := refusal(folder, options, plugins):
            # Only a crash of transformers' own forward pass is a verdict on the architecture.
            is_judged = not reason.startswith(CRASH) or reason.startswith(PLAIN_CRASH)
            return "refused" if is_judged else "WRONG", reason
        with open_engine(folder, plugins, **options) as engine:
            error = largest_error(engine, folder)
        return "matches" if error < TOLERANCE else "WRONG", f"{error:.1e}"


def refusal(folder, options, plugins):
    """Returns the reason for which a model is refused before its weights are read, or None."""
    try:
        resolve_config(EngineOptions(model=str(folder), load_format="dummy", **options), plugins)
    except ModelError as error:
        return str(error).split(": ", 1)[1].split("transformers' code: ")[-1]
    return None


def run_in_time(*arguments):
    signal.alarm(SECONDS_EACH)
    try:
        return run(*arguments)
    except (Exception, OutOfTime) as error:
        return "WRONG", f"{type(error).__name__}: {one_line(error)}"
    finally:
        signal.alarm(0)


def describe(results):
    """Returns the list for the docs."""

    def names(model_types):
        return ", ".join(f"`{each}`" for each in sorted(model_types))

    by_outcome, by_reason = defaultdict(list), defaultdict(list)
    for model_type, (outcome, detail) in results.items():
        by_outcome[outcome].append(model_type)
        if outcome == "refused":
            reason = re.sub(r"its \w+ layers", "its layers", re.split(r"[:;]| \(", detail)[0])
            by_reason[reason].append(model_type)
    matches, refused, unbuilt = (by_outcome[each] for each in ("matches", "refused", "unbuilt"))
    paragraphs = [
        f"Of the {len(results)} causal model types in transformers {transformers.__version__}, "
        f"{len(matches)} match, {len(refused)} are refused, and {len(unbuilt)} could not be built.",
        f"**These match:** {names(matches)}.",
        *[f"**No tiny checkpoint could be built of:** {names(unbuilt)}."] * bool(unbuilt),
    ]
    rows = [f"| {reason} | {names(each)} |" for reason, each in sorted(by_reason.items())]
    table = "\n".join(["| Refused because | Model types |", "|---|---|", *rows])
    wrapped = (textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs)
    return "\n\n".join([*wrapped, table]) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="TYPE")
    parser.add_argument("--device", default="cpu", choices=["cpu", "portable", "cuda-emulated"])
    parser.add_argument("--results", type=Path, metavar="FILE")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.model_types) - set(MODEL_TYPES):
        parser.error(f"transformers has no causal model of type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGALRM, out_of_time)

    is_resumed = args.results and args.results.exists()
    results = json.loads(args.results.read_text()) if is_resumed else {}
    plugins = Plugins.discover()
    for model_type in args.model_types or [each for each in MODEL_TYPES if each not in results]:
        results[model_type] = run_in_time(model_type, args.device, plugins)
        print(f"{model_type:28}", *results[model_type], flush=True)
        if args.results:
            args.results.write_text(json.dumps(results, indent=1))

    results = {each: results[each] for each in args.model_types or MODEL_TYPES}
    if wrong := [each for each, (outcome, _) in results.items() if outcome == "WRONG"]:
        sys.exit(f"neither matched nor refused: {', '.join(wrong)}")
    if args.model_types:
        return
    if sum(outcome == "matches" for outcome, _ in results.values()) < MIN_MATCHES:
        sys.exit(f"fewer than {MIN_MATCHES} match")
    page = PAGE.read_text()
    updated = LIST.sub(lambda _: describe(results), page)
    if args.write:
        PAGE.write_text(updated)
    elif updated != page:
        sys.exit(f"the list in {PAGE.name} is out of date; pass --write")


if __name__ == "__main__":
    main()
