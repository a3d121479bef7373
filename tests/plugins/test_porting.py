"""Follows docs/porting.md on each track: its edits apply, and its commands print what it shows."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.plugins.installing import pip_install, run_ferrule
from tests.support.servers import run_server

GUIDE = Path(__file__).parents[2] / "docs/porting.md"
_TIMED = r"[\d.]+(e[-+]\d+)?( ?(us|ms|s|[kMG]?(B|FLOP))\b|%( mem| flop)?|x\b)?"


def blocks_of(track):
    """Returns the language and text of each code block. A word after the language is its track."""
    blocks = re.findall(r"```(\w+) ?(\w*)\n(.*?)```", GUIDE.read_text(), re.S)
    assert {tag for _, tag, _ in blocks} == {"", "torch", "numpy"}
    return [(language, code) for language, tag, code in blocks if tag in ("", track)]


def apply_diff(folder, diff):
    header, _, hunks = diff.partition("\n")
    path = folder / header.removeprefix("--- ")
    source = path.read_text()
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != skip) for skip in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)


def words_of(text):
    """Returns the text without what depends on the processor: figures, and the ranking of ops."""
    text = re.sub(r"\w+ \([^()]*%\)(, then)?", "", text)
    return " ".join(re.sub(_TIMED, "", text).split())


class Reader:
    """Runs the guide's commands, with packages installed into `site` and not into the venv."""

    def __init__(self, folder, track):
        self.folder, self.site, self.runs = folder, folder / "site", []
        self.site.mkdir()
        # Python reads an editable install's .pth file only in a site folder.
        (self.site / "sitecustomize.py").write_text(
            f"import site; site.addsitedir({str(self.site)!r})"
        )
        (self.site / "torch_acme.py").touch()
        self.device_flags = ["--backend-option", "torch_device=cpu"] * (track == "torch")

    def run(self, command):
        match shlex.split(command):
            case ["cd", name]:
                self.folder /= name
            case ["pip", "install", "--editable", project]:
                pip_install(self.site, "--editable", project, cwd=self.folder)
            case ["ferrule", "conformance", *flags]:
                self.runs.append(self.ferrule("conformance", *flags, *self.device_flags))
            case ["ferrule", "serve", model, *flags]:
                with run_server(model, *flags, *self.device_flags) as server:
                    question = [{"role": "user", "content": "What is the capital of France?"}]
                    reply = server.client.chat.completions.create(
                        model=model, messages=question, max_tokens=12, temperature=0
                    )
                    self.answer, self.log = reply.choices[0].message.content, server.log
            case ["ferrule", *arguments]:
                self.ferrule(*arguments).check_returncode()
            case ["cc", *flags]:
                subprocess.run(["cc", *flags], cwd=self.folder, check=True)
            case _:
                pytest.fail(f"the test cannot run {command!r}")

    def ferrule(self, *arguments):
        done = run_ferrule(self.site, *arguments, cwd=self.folder)
        print("$ ferrule", *arguments, f"\n{done.stdout}{done.stderr}")
        return done


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("track", ["torch", "numpy"])
def test_the_guide_leads_through_a_failure_to_a_proved_kernel(track, tmp_path, monkeypatch):
    reader, shown = Reader(tmp_path, track), []
    monkeypatch.setenv("PYTHONPATH", str(reader.site))
    for language, code in blocks_of(track):
        if language == "sh":
            for command in code.splitlines():
                reader.run(command)
        elif language == "diff":
            apply_diff(reader.folder, code)
        elif language == "text":
            shown += [(line, words_of(reader.runs[-1].stdout)) for line in code.splitlines()]
        else:  # a whole file, named in its first comment
            (reader.folder / code.split()[1]).write_text(code)

    assert [run.returncode for run in reader.runs] == [0, 0, 1, 0, 0]
    assert [line for line, printed in shown if words_of(line) not in printed] == []
    results = json.loads((reader.folder / "acme.json").read_text())["results"]
    assert "on acme" in next(r["detail"] for r in results if r["name"] == "attention.windows")
    assert "acme (attention)" in reader.log
    assert "Paris" in reader.answer
