"""A checkpoint's files, in a folder or on the Hugging Face Hub, fetched one at a time."""

import functools
import json
import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from ferrule.core.errors import ModelError

logger = logging.getLogger(__name__)

# Beside a repository's snapshots in the cache: an empty file for each that a mirror lacked.
_ABSENT_FOLDER = ".ferrule_absent_v1"


def one_line(error: BaseException) -> str:
    """Another library's complaint, short enough to quote in a message."""
    return " ".join(str(error).split())[:300] or type(error).__name__


class CheckpointFiles(ABC):
    def __init__(self, model: str) -> None:
        self.model = model
        self.unseen: set[str] = set()
        """Files that were taken to be absent only because the Hub could not be asked."""

    @abstractmethod
    def find(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has none."""

    @abstractmethod
    def names(self) -> list[str]:
        """The paths in the checkpoint, two levels deep at least, as far as can be told."""

    def require_seen(self, *names: str) -> None:
        """Raises if `find` could not tell whether one of these exists."""
        for name in names:
            if name in self.unseen:
                raise self.never_fetched(name)

    def report_unseen(self) -> None:
        """Logs the files that the result may, but is not likely to, depend on."""
        if self.unseen:
            logger.warning(
                "%s is taken to have none of these files, which are not in the cache: %s. "
                "One start with the Hub in reach settles it",
                self.model,
                ", ".join(sorted(self.unseen)),
            )

    def never_fetched(self, name: str) -> ModelError:
        return self.error(
            f"{name} was never fetched, and the results depend on it. Start once with the Hub in "
            "reach, or name a folder that holds the whole checkpoint"
        )

    def error(self, reason: str) -> ModelError:
        return ModelError(f"cannot load {self.model!r}: {reason}")

    def read_json(self, name: str) -> dict[str, Any] | None:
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


class FolderFiles(CheckpointFiles):
    def __init__(self, model: str, folder: Path) -> None:
        super().__init__(model)
        self._folder = folder.absolute()

    def find(self, name: str) -> Path | None:
        path = self._folder / name
        return path if path.is_file() else None

    def names(self) -> list[str]:
        return _paths_in(self._folder)


class HubFiles(CheckpointFiles):
    """With the Hub out of reach, a file that the cache lacks is absent, unseen or a refusal."""

    def __init__(self, model: str, revision: str | None, cache: str | None) -> None:
        super().__init__(model)
        self._revision = revision
        self._cache = None if cache is None else Path(cache).expanduser().absolute()
        self._snapshot: Path | None = None
        self._cache_only = False
        self._found: dict[str, Path | None] = {}

    @property
    def _commit(self) -> str | None:
        return self._snapshot.name if self._snapshot else None

    def error(self, reason: str) -> ModelError:
        note = " (only cached files were seen: the Hub is out of reach)" if self._cache_only else ""
        return super().error(reason + note)

    def find(self, name: str) -> Path | None:
        if name not in self._found:
            self._found[name] = self._locate(name)
        return self._found[name]

    def names(self) -> list[str]:
        if (listed := self._cached_listing()) is not None:
            return listed
        if not (self._cache_only or hub.constants.HF_HUB_OFFLINE):
            with suppress(Exception):  # not every mirror lists
                info = hub.model_info(
                    self.model,
                    revision=self._commit or self._revision,
                    timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
                )
                return [file.rfilename for file in info.siblings or ()]
        return _paths_in(self._snapshot) if self._snapshot else []

    def _locate(self, name: str) -> Path | None:
        if self._commit is not None:
            cached = hub.try_to_load_from_cache(self.model, name, self._cache, self._commit)
            if cached is not None:  # a path, or the cache's note that there is no such file
                return Path(cached) if isinstance(cached, str) else None
        path = self._download(name)
        if path is not None and self._snapshot is None:
            # Later files come from the same commit, even if the branch moves meanwhile.
            self._snapshot = path.parents[len(Path(name).parts) - 1]
        return path

    def _cached_listing(self) -> list[str] | None:
        """Downloading a snapshot, whole or in part, leaves one."""
        try:
            revision = self._commit or self._revision
            tree = hub.get_cached_repo_tree(self.model, revision=revision, cache_dir=self._cache)
        except hub_errors.CachedRepoTreeNotFoundError:
            return None
        return [entry.path for entry in tree]

    def _note_miss(self, snapshot: Path, name: str, status: int | None) -> None:
        note = snapshot.parents[1] / _ABSENT_FOLDER / snapshot.name / name
        if status == 404:
            # A mirror's "no such file" is a bare 404, of which huggingface_hub keeps no note.
            with suppress(OSError):  # a read-only cache
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            return
        self._cache_only = True
        _warn_once_of_cache(self.model)
        if (listed := self._cached_listing()) is not None:
            if name in listed:
                raise self.never_fetched(name)
        elif not note.is_file():
            self.unseen.add(name)

    def _download(self, name: str) -> Path | None:
        revision = self._commit or self._revision
        # Told nothing, huggingface_hub loads its certificates before it sees that it is offline.
        is_offline = hub.constants.HF_HUB_OFFLINE
        stay_local = self._cache_only or is_offline
        try:
            return Path(
                hub.hf_hub_download(
                    self.model,
                    name,
                    revision=revision,
                    cache_dir=self._cache,
                    local_files_only=stay_local,
                )
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            status = None
            if isinstance(cause, hub_errors.HfHubHTTPError):
                status = cause.response.status_code
            if self._snapshot is not None:
                self._note_miss(self._snapshot, name, status)
                return None
            if hub.try_to_load_from_cache(self.model, name, self._cache, revision) is not None:
                return None  # the cache's note that there is no such file
            why = "HF_HUB_OFFLINE is set" if is_offline else one_line(cause)
            reason = "it is neither a folder nor in the cache, and the Hugging Face Hub " + (
                f"answers {status} for its {name}"
                if status
                else f"is out of reach ({why}) for its {name}"
            )
        except hub_errors.GatedRepoError:
            reason = "it is gated. Ask for access on its Hugging Face page, then set HF_TOKEN"
            reason += " or run `hf auth login`"
        except hub_errors.RevisionNotFoundError:
            reason = f"it has no revision {self._revision!r}"
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            reason = (
                "it is neither a folder nor a model on the Hugging Face Hub "
                "(a private model needs HF_TOKEN)"
            )
        except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
            reason = f"downloading {name} failed ({one_line(error)})"
        raise self.error(reason)


@functools.cache
def _warn_once_of_cache(model: str) -> None:
    """A start opens the checkpoint several times."""
    logger.warning("the Hub is out of reach: using cached files of %s", model)


def _paths_in(folder: Path) -> list[str]:
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def is_inside(name: str) -> bool:
    """Whether a path that a checkpoint's own file names stays within the checkpoint."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def open_checkpoint(model: str, revision: str | None, cache: str | None = None) -> CheckpointFiles:
    """A folder of that name wins over the Hub. `cache` replaces the Hub's usual cache folder."""
    path = Path(model)
    try:
        if model.startswith("~"):
            path = path.expanduser()
        if path.is_dir():
            return FolderFiles(model, path)
        is_file = path.exists()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot load {model!r}: {one_line(error)}") from None
    if model.endswith(".gguf"):
        raise ModelError(f"cannot load {model!r}: GGUF is not supported; use safetensors")
    if is_file:
        raise ModelError(f"cannot load {model!r}: it is a file; name the checkpoint's folder")
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"cannot load {model!r}: there is no such folder")
    return HubFiles(model, revision, cache)
