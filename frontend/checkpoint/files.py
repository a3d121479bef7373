"""Finds and reads a checkpoint's files, in a local folder or on the Hugging Face Hub."""

import functools
import glob
import json
import logging
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from ferrule.core.errors import ModelError

logger = logging.getLogger(__name__)

_CONFIG_FILES = ["config.json", "generation_config.json", "tokenizer_config.json"]


def one_line(error: BaseException) -> str:
    """Shortens another library's error to one line, to quote in a message."""
    return " ".join(str(error).split())[:300] or type(error).__name__


class CheckpointFiles:
    """The files of a checkpoint in a local folder."""

    def __init__(self, model: str, folder: Path) -> None:
        self.model = model
        self.folder = folder.absolute()
        self.unverified: set[str] = set()
        """The files that `find` took to be absent only because the Hub could not be asked."""

    def download(self, *names: str) -> None:
        """Downloads, in parallel, those of these files that exist and are not in `folder` yet."""

    def find(self, name: str) -> Path | None:
        """Returns a file's local path, after any download, or None if there is no such file."""
        self.download(name)
        path = self.folder / name
        return path if path.is_file() else None

    def names(self) -> list[str]:
        """Lists the checkpoint's files, at least two levels deep."""
        paths = (path for pattern in ("*", "*/*") for path in self.folder.glob(pattern))
        return [path.relative_to(self.folder).as_posix() for path in paths if path.is_file()]

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Returns the JSON object in a file, or None if there is no such file."""
        path = self.find(name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.error(f"{name} is damaged ({one_line(error)})") from None
        if not isinstance(content, dict):
            raise self.error(f"{name} is damaged (it is not a JSON object)")
        return content

    def require_verified(self, *names: str) -> None:
        """Raises `ModelError` if `find` could not tell whether one of these files exists."""
        for name in names:
            if name in self.unverified:
                raise self.never_fetched(name)

    def warn_unverified(self) -> None:
        """Logs the files that were taken to be absent without the Hub's word for it."""
        if self.unverified:
            logger.warning(
                "%s is taken to have none of these files, which are not in the cache: %s. "
                "One start with the Hub in reach settles it",
                self.model,
                ", ".join(sorted(self.unverified)),
            )

    def never_fetched(self, name: str) -> ModelError:
        return self.error(
            f"{name} was never fetched, and the results depend on it. Start once with the Hub in "
            "reach, or name a folder that holds the whole checkpoint"
        )

    def error(self, reason: str) -> ModelError:
        return ModelError(f"cannot load {self.model!r}: {reason}")


class HubFiles(CheckpointFiles):
    """The files of one commit of a Hub repository, downloaded to the cache when asked for."""

    def __init__(self, model: str, revision: str | None, cache_dir: str | None) -> None:
        self.model, self._revision, self._cache_dir = model, revision, cache_dir
        self._hub_error = _ping_hub(model, revision)
        super().__init__(model, self._snapshot_download(_CONFIG_FILES, revision, _SilentProgress))
        self._commit = self.folder.name
        try:
            tree = hub.get_cached_repo_tree(model, revision=self._commit, cache_dir=cache_dir)
            self._listing: list[str] | None = [entry.path for entry in tree]
        except hub_errors.CachedRepoTreeNotFoundError:  # another program filled the cache
            self._listing = None

    def names(self) -> list[str]:
        return super().names() if self._listing is None else self._listing

    def download(self, *names: str) -> None:
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self._hub_error is not None:
            _warn_cache_only(self.model)
        if self._listing is None:
            # The cache may have noted that a file does not exist; None means that it has not.
            cache_dir = self.folder.parents[2]
            self.unverified.update(
                name
                for name in missing
                if hub.try_to_load_from_cache(self.model, name, cache_dir, self._commit) is None
            )
        elif missing := [name for name in missing if name in self._listing]:
            if self._hub_error is not None:
                raise self.never_fetched(missing[0])
            self._snapshot_download(missing, self._commit, tqdm)

    def error(self, reason: str) -> ModelError:
        note = " (only cached files were seen: the Hub is out of reach)"
        return super().error(reason + note * bool(self._hub_error))

    def _snapshot_download(
        self, names: list[str], revision: str | None, progress: type[tqdm]
    ) -> Path:
        try:
            folder = hub.snapshot_download(
                self.model,
                revision=revision,
                cache_dir=self._cache_dir,
                allow_patterns=list(map(glob.escape, names)),
                local_files_only=self._hub_error is not None,
                tqdm_class=progress,
            )
        except hub_errors.IncompleteSnapshotError as error:
            folder = error.snapshot_path  # `download` refuses a missing file once it is needed
        except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
            raise super().error(self._explain(self._hub_error or error, names)) from None
        return Path(folder)

    def _explain(self, error: Exception, names: list[str]) -> str:
        match error:
            case hub_errors.GatedRepoError():
                return (
                    "it is gated. Ask for access on its Hugging Face page, then set HF_TOKEN or "
                    "run `hf auth login`"
                )
            case hub_errors.RevisionNotFoundError():
                return f"it has no revision {self._revision!r}"
            case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
                return (
                    "it is neither a folder nor a model on the Hugging Face Hub "
                    "(a private model needs HF_TOKEN)"
                )
        if self._hub_error is None:
            files = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more files"
            return f"downloading {files} failed ({one_line(error.__cause__ or error)})"
        return "it is neither a folder nor in the cache, and the Hugging Face Hub " + (
            f"answers {error.response.status_code} for it"
            if isinstance(error, hub_errors.HfHubHTTPError)
            else f"is out of reach ({one_line(error)})"
        )


class _SilentProgress(tqdm):
    """A hidden progress bar. `snapshot_download` draws one even if every file is cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def _ping_hub(model: str, revision: str | None) -> Exception | None:
    """Returns the reason why the Hub cannot serve this model, or None if it can.

    `snapshot_download` has no timeout, so a Hub that never answers would keep a cached model from
    starting.
    """
    if hub.constants.HF_HUB_OFFLINE:  # a call would first load the HTTP client's certificates
        return hub_errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
    try:
        hub.model_info(model, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
        return error
    return None


@functools.cache  # one start opens a checkpoint several times
def _warn_cache_only(model: str) -> None:
    logger.warning("the Hub is out of reach: using cached files of %s", model)


def is_inside(name: str) -> bool:
    """Whether a path that a checkpoint's own file names stays within the checkpoint."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def open_checkpoint(
    model: str, revision: str | None, cache_dir: str | None = None
) -> CheckpointFiles:
    """Opens the folder named `model` or, if there is none, the Hub repository of that name."""
    path = Path(model)
    try:
        if model.startswith("~"):
            path = path.expanduser()
        if path.is_dir():
            return CheckpointFiles(model, path)
        is_file = path.exists()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot load {model!r}: {one_line(error)}") from None
    if model.endswith(".gguf"):
        raise ModelError(f"cannot load {model!r}: GGUF is not supported; use safetensors")
    if is_file:
        raise ModelError(f"cannot load {model!r}: it is a file; name the checkpoint's folder")
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"cannot load {model!r}: there is no such folder")
    return HubFiles(model, revision, cache_dir)
