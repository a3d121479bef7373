"""A checkpoint's files, in a folder or on the Hugging Face Hub, fetched one at a time."""

import json
import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from ferrule.core.errors import ModelError

logger = logging.getLogger(__name__)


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
        """What the checkpoint holds, as far as can be told. Only for explaining a refusal."""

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
        return [path.name for path in self._folder.iterdir()]


class HubFiles(CheckpointFiles):
    def __init__(self, model: str, revision: str | None) -> None:
        super().__init__(model)
        self._revision = revision
        self._commit: str | None = None
        self._cache_only = False

    def error(self, reason: str) -> ModelError:
        note = " (only cached files were seen: the Hub is out of reach)" if self._cache_only else ""
        return super().error(reason + note)

    def find(self, name: str) -> Path | None:
        if self._commit is not None:
            cached = hub.try_to_load_from_cache(self.model, name, revision=self._commit)
            if cached is not None:  # a path, or the cache's note that there is no such file
                return Path(cached) if isinstance(cached, str) else None
        path = self._download(name)
        if path is not None and self._commit is None:
            # Later files come from the same commit, even if the branch moves meanwhile.
            self._commit = path.parents[len(Path(name).parts) - 1].name
        return path

    def names(self) -> list[str]:
        try:
            return (
                [] if self._cache_only else hub.list_repo_files(self.model, revision=self._revision)
            )
        except Exception:
            return []

    def _download(self, name: str) -> Path | None:
        revision = self._commit or self._revision
        # Told nothing, huggingface_hub loads its certificates before it sees that it is offline.
        is_offline = hub.constants.HF_HUB_OFFLINE
        stay_local = self._cache_only or is_offline
        try:
            return Path(
                hub.hf_hub_download(
                    self.model, name, revision=revision, local_files_only=stay_local
                )
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            status = None
            if isinstance(cause, hub_errors.HfHubHTTPError):
                status = cause.response.status_code
            if self._commit is not None:
                # A mirror says "no such file" with a bare 404. Otherwise the Hub is out of reach,
                # and the checkpoint is whatever the cache holds.
                if status != 404 and not self._cache_only:
                    logger.warning("the Hub is out of reach: using cached files of %s", self.model)
                    self._cache_only = True
                if status != 404:
                    self.unseen.add(name)
                return None
            why = "HF_HUB_OFFLINE is set" if is_offline else one_line(cause)
            reason = "it is neither a folder nor in the cache, and the Hugging Face Hub " + (
                f"answers {status} for it" if status else f"is out of reach ({why})"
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


def open_checkpoint(model: str, revision: str | None) -> CheckpointFiles:
    """A folder of that name wins over the Hub."""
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
    return HubFiles(model, revision)
