"""Measures `ferrule run-batch` for docs/batch.md. Linux only.

python -m tests.ferrule.batch.measure memory LINES
python -m tests.ferrule.batch.measure speed MODEL
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.ferrule.batch.files import encode, request
from tests.support.checkpoints import save_tiny_model
from tests.support.servers import FERRULE

_NUM_CHATS = 256
_NUM_TOKENS = 32


def run_batch(folder, model):
    """Returns the summary, its seconds, and the peak memory in MiB of the command's own process."""
    command = [*FERRULE, "run-batch", "-i", folder / "in", "-o", folder / "out", model]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        while process.poll() is None:
            with suppress(TypeError):  # a process that is exiting has no such line
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
            time.sleep(0.2)
    assert process.returncode in (0, 3), (folder / "log").read_text()
    summary = (folder / "log").read_text().splitlines()[-1]
    return summary, float(re.search(r"\(([\d,.]+) s\)", summary)[1].replace(",", "")), peak


def measure_memory(folder, num_lines):
    """Of every ten lines, three generate a token, three repeat ids and four have a wrong url."""
    (model := folder / "model").mkdir()
    save_tiny_model(model)
    with (folder / "in").open("wb") as file:
        for start in range(0, int(num_lines), 10):
            lines = [request(f"r{start + i}", prompt="Hi", max_tokens=1) for i in range(3)]
            wrong = [request(f"r{start + i}", "/nowhere") for i in range(3, 7)]
            file.write(encode(*lines, *lines, *wrong))
    for name in ("first run", "rerun"):
        summary, _, peak = run_batch(folder, model)
        print(f"{name}: {peak:.0f} MiB; {summary}", flush=True)


def measure_speed(folder, model):
    """Runs the same chats through both, in turn. Neither time includes the start."""
    from ferrule import LLM, SamplingParams

    chats = [[{"role": "user", "content": f"{i}. Tell me a story."}] for i in range(_NUM_CHATS)]
    settings = {"max_tokens": _NUM_TOKENS, "temperature": 0, "ignore_eos": True}
    url = "/v1/chat/completions"
    lines = (request(i, url, messages=chat, **settings) for i, chat in enumerate(chats))
    (folder / "in").write_bytes(encode(*lines))
    for _ in range(4):
        with LLM(model) as llm:
            started_at = time.monotonic()
            llm.chat(chats, SamplingParams(**settings), use_tqdm=False)
            offline = time.monotonic() - started_at
        (folder / "out").unlink(missing_ok=True)
        summary, batch, _ = run_batch(folder, model)
        print(f"LLM.chat {offline:.1f} s; {summary}; ratio {offline / batch:.2f}", flush=True)


if __name__ == "__main__":
    measure = {"memory": measure_memory, "speed": measure_speed}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), sys.argv[2])
