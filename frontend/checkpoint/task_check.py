"""Checks `--runner`, `--convert` and `--task` against what the checkpoint does."""

from ferrule.core.config import EngineOptions, Task
from ferrule.core.errors import ConfigError

# An embedder scores too, by cosine. vLLM runs a reranker as a classifier with one label.
_TASKS_THAT_FIT: dict[str, tuple[Task, ...]] = {
    "generate": ("generate",),
    "pooling": ("embed", "score"),
    "embed": ("embed",),
    "embedding": ("embed",),
    "score": ("embed", "score"),
    "classify": ("score",),
}
_KIND: dict[Task, str] = {
    "generate": "generates text (an embedder has sentence-transformers' modules.json)",
    "embed": "is an embedder",
    "score": "is a reranker",
}


def check_task(options: EngineOptions, task: Task) -> None:
    """The checkpoint's files decide `task`, so a flag that asks for another is refused."""
    asked = {"--runner": options.runner, "--convert": options.convert, "--task": options.task}
    unfit = [
        f"{flag} {value}"
        for flag, value in asked.items()
        if value not in ("auto", "none") and task not in _TASKS_THAT_FIT[value]
    ]
    if unfit:
        raise ConfigError(
            f"{', '.join(unfit)}: {options.model!r} {_KIND[task]}, "
            "and a checkpoint is never converted to another task"
        )
