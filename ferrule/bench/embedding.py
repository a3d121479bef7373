"""Measures embedding throughput on fixed texts, beside sentence-transformers if installed."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from random import Random
from statistics import median
from time import perf_counter, sleep
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel
from rich.table import Table
from rich.text import Text

from ferrule.core.config import EngineOptions
from ferrule.core.host import usable_cores
from ferrule.core.plugins import Plugins
from ferrule.llm import LLM
from ferrule.outputs import EmbeddingRequestOutput

NUM_TEXTS = 1000
_FERRULE, _PEER = "ferrule", "sentence-transformers"
_WARMUP_TEXTS = 64
_SETTLE_SECONDS = 0.3
"""The pause before a run, which outlasts the spinning of the other engine's idle threads."""
_WORDS = """
the of and to in a is that for it as with was on by not are from or at this which but have an
they one all their has more when will other new some time these two may first water river city
market winter garden engine letter music doctor window bridge forest library kitchen station
measure carry explain follow remember build travel decide quietly often almost early narrow bright
heavy ancient careful photosynthesis thermostat unremarkable archipelago reimbursement 1987 42
""".split()  # noqa: SIM905


class EmbeddingReport(BaseModel):
    """The embedding benchmark's report. Its fields are the keys of the JSON file."""

    version: int = 1
    """The format's version. Adding a field does not raise it."""
    task: Literal["embed"] = "embed"
    ferrule_version: str
    model: str
    engine: dict[str, str]
    peer: dict[str, str] | None
    threads: int | None
    texts: int
    tokens: int
    runs: dict[str, list[float]]
    texts_per_second: dict[str, float]
    ratio: float | None
    least_cosine: float | None

    def render(self) -> Table:
        caption = f"{self.texts:,} texts, {self.tokens:,} tokens. "
        if self.least_cosine is None:
            caption += f"Install {_PEER} to compare."
        else:
            caption += f"Least cosine between the two: {self.least_cosine:.6f}"
        table = Table("engine", title=Text(self.model), caption=caption)
        for heading in ("texts/s", "range", "ratio"):
            table.add_column(heading, justify="right")
        for name, runs in self.runs.items():
            table.add_row(
                name,
                f"{self.texts_per_second[name]:,.1f}",
                f"{min(runs):,.0f} to {max(runs):,.0f}",
                f"{self.ratio:.2f}x" if self.ratio and name == _FERRULE else "-",
            )
        return table


def _make_texts(count: int) -> list[str]:
    """Makes texts of log-normal lengths: many queries and sentences, and a few long passages."""
    random = Random(0)
    lengths = (min(400, 2 + int(random.lognormvariate(3.4, 0.9))) for _ in range(count))
    return [" ".join(random.choices(_WORDS, k=length)).capitalize() + "." for length in lengths]


def measure_embedding(options: EngineOptions, repeats: int) -> EmbeddingReport:
    """Times Ferrule, and sentence-transformers if it is installed, on the same texts."""
    texts = _make_texts(NUM_TEXTS)
    keywords, requested = options.model_dump(exclude_defaults=True), None
    if "threads" in Plugins.discover().choose_backend(options.device).Options.model_fields:
        requested = options.backend_options.get("threads") or usable_cores()
        keywords["backend_options"] = options.backend_options | {"threads": requested}
    with LLM(**keywords, truncate_long_inputs=True) as llm:
        threads = None if requested is None else int(requested)  # the backend has checked it by now

        def embed(batch: list[str]) -> list[EmbeddingRequestOutput]:
            llm.engine.reset_prefix_cache()
            return llm.embed(batch, use_tqdm=False)

        engines: dict[str, Callable[[list[str]], Any]] = {_FERRULE: embed}
        peer_info = None
        if find_spec("sentence_transformers"):
            peer = _load_peer(options, threads, llm.engine.settings.max_model_len)
            engines[_PEER] = lambda batch: peer.encode(batch, show_progress_bar=False)
            peer_info = {"version": version(_PEER), "device": str(peer.device)}
        runs, outputs = _run_in_turn(engines, texts, repeats)
        description = llm.engine.executor.describe()

    medians = {name: median(rates) for name, rates in runs.items()}
    return EmbeddingReport(
        ferrule_version=version("ferrule"),
        model=options.model,
        engine=description,
        peer=peer_info,
        threads=threads,
        texts=len(texts),
        tokens=sum(len(output.prompt_token_ids) for output in outputs[_FERRULE]),
        runs=runs,
        texts_per_second=medians,
        ratio=medians[_FERRULE] / medians[_PEER] if peer_info else None,
        least_cosine=_least_cosine(outputs[_FERRULE], outputs[_PEER]) if peer_info else None,
    )


def _load_peer(options: EngineOptions, threads: int | None, max_tokens: int) -> Any:
    """Loads sentence-transformers, on the CPU if Ferrule's backend takes a number of threads."""
    if threads is not None:
        import_module("torch").set_num_threads(threads)
    peer = import_module("sentence_transformers").SentenceTransformer(
        options.model,
        revision=options.revision,
        cache_folder=options.download_dir,
        device="cpu" if threads else None,
    )
    peer.max_seq_length = max_tokens
    return peer


def _run_in_turn(
    engines: dict[str, Callable[[list[str]], Any]], texts: list[str], repeats: int
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Returns each engine's texts/s in each run, and its last output."""
    runs: dict[str, list[float]] = {name: [] for name in engines}
    outputs = {name: embed(texts[:_WARMUP_TEXTS]) for name, embed in engines.items()}
    for _ in range(repeats):
        for name, embed in engines.items():
            sleep(_SETTLE_SECONDS)
            began = perf_counter()
            outputs[name] = embed(texts)
            runs[name].append(len(texts) / (perf_counter() - began))
    return runs, outputs


def _least_cosine(outputs: list[EmbeddingRequestOutput], theirs: Any) -> float:
    ours = np.array([output.outputs.embedding for output in outputs])
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float((np.vecdot(ours, theirs) / norms).min())
