"""Checks `--runner`, `--convert` and `--task` against what the checkpoint does."""

from ferrule.core.config import EngineOptions, Task
from ferrule.core.errors import ConfigError

# An embedder scores too, by cosine. A reranker is a classifier with one label.
_COMPATIBLE_TASKS: dict[str, tuple[Task, ...]] = {
    "generate": ("generate",),
    "pooling": ("embed", "score", "classify"),
    "embed": ("embed",),
    "embedding": ("embed",),
    "score": ("embed", "score"),
    "classify": ("score", "classify"),
}
_KIND: dict[Task, str] = {
    "generate": "generates text (an embedder has sentence-transformers' modules.json)",
    "embed": "is an embedder",
    "score": "is a reranker",
    "classify": "is a classifier",
}


def check_task(options: EngineOptions, task: Task) -> None:
    """Raises `ConfigError` if a flag asks for another task than the checkpoint's own `task`."""
    asked = {"--runner": options.runner, "--convert": options.convert, "--task": options.task}
    conflicts = [
        f"{flag} {value}"
        for flag, value in asked.items()
        if value not in ("auto", "none") and task not in _COMPATIBLE_TASKS[value]
    ]
    if conflicts:
        raise ConfigError(
            f"{', '.join(conflicts)}: {options.model!r} {_KIND[task]}, "
            "and a checkpoint is never converted to another task"
        )
