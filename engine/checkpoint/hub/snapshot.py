"""One commit of a repository in the Hub's cache, and the finding of the commit that a branch or a tag stands for.

The cache has the layout of the Hub's client, and other programs may share it. What that client does not keep is in a
folder named `qwen2vl` beside each repository's `snapshots`.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants

from engine.checkpoint.hub.download import Download
from engine.checkpoint.hub.retries import BRIEF_SECONDS, HubError, NoSuchRevision, Retries
from engine.disk_cache import write_whole
from engine.errors import SetupError

logger = logging.getLogger(__name__)

T = TypeVar("T")
_COMMIT = re.compile("[0-9a-f]{40}")
_REPOSITORY = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*")
_WHOLE_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


def resolve(repo: str, revision: str | None, patience: float | None = None, or_cached: bool = True) -> str:
    """Asks the Hub for the revision's commit. If the Hub does not say, `or_cached` uses the one that is cached."""
    revision, root = revision or "main", _root(repo)
    if _COMMIT.fullmatch(revision):
        return revision
    if ".." in revision or revision.startswith("/") or not revision.isprintable():
        raise SetupError(f"{revision!r} is not the name of a branch, a tag or a commit.")
    latest, earlier = root / "refs" / revision, root / "qwen2vl" / "earlier-refs" / revision
    known = [Snapshot(repo, commit) for commit in map(_read, (latest, earlier)) if _COMMIT.fullmatch(commit)]
    # The branch may have moved to a commit whose download never finished.
    cached = max((each for each in known if each.has_config), key=lambda each: each.has_weights, default=None)
    fallback = cached if or_cached or constants.HF_HUB_OFFLINE else None
    try:
        commit, sizes = _describe(repo, revision, BRIEF_SECONDS if fallback and fallback.has_weights else patience)
    except HubError as failure:
        if not fallback or isinstance(failure, NoSuchRevision):
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("%s Its cached commit %s is used.", failure, fallback.commit)
        return fallback.commit
    Snapshot(repo, commit).note("files", sizes)
    if cached and cached.commit != commit:
        _write(earlier, cached.commit)
    _write(latest, commit)
    logger.info("%s at %s is commit %s.", repo, revision, commit)
    return commit


class Snapshot:
    """A commit never changes, so nothing that is cached of it is asked for again."""

    def __init__(self, repo: str, commit: str, patience: float | None = None) -> None:
        self.repo, self.commit, self._patience = repo, commit, patience
        self.folder = _root(repo) / "snapshots" / commit

    @property
    def has_config(self) -> bool:
        return any((self.folder / name).is_file() for name in ("config.json", "adapter_config.json"))

    @property
    def has_weights(self) -> bool:
        for index in self.folder.glob("*.index.json"):
            with suppress(ValueError, KeyError):
                if all((self.folder / name).is_file() for name in set(json.loads(_read(index))["weight_map"].values())):
                    return True
        return any((self.folder / name).is_file() for name in _WHOLE_WEIGHTS)

    def files(self) -> dict[str, int]:
        """The size of each file that the commit has, whether or not it is cached."""
        if (sizes := self._noted("files")) is None:
            self.note("files", sizes := self._list())
        return sizes or {path.relative_to(self.folder).as_posix(): 0 for path in self.folder.rglob("*")}

    def _list(self) -> dict[str, int]:
        """Empty if the list cannot be had, and the cached files are to be taken for all."""
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):  # `hf download` leaves a list, and transformers does not
            return {
                file.path: file.size for file in huggingface_hub.get_cached_repo_tree(self.repo, revision=self.commit)
            }
        try:
            return _describe(self.repo, self.commit, BRIEF_SECONDS if self.has_weights else self._patience)[1]
        except HubError as failure:
            if not self.has_config:
                raise
            if not constants.HF_HUB_OFFLINE:
                logger.warning("%s Its cached files are taken to be all that it has.", failure)
            return {}

    def missing(self, names: Iterable[str]) -> dict[str, int]:
        """Those of these files that the commit has and the cache lacks, with their sizes."""
        absent = [name for name in names if not (self.folder / name).is_file()]
        sizes = self.files() if absent else {}
        return {name: sizes[name] for name in absent if name in sizes}

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of these files that the commit has and the cache lacks."""
        if not (missing := self.missing(names)):
            return
        try:
            _require_online(self.repo)
            Download(self.repo, self.folder, missing, Retries(self.repo, self.commit, self._patience)).run()
        except HubError as failure:
            if failure.kind == "refused":
                raise
            if left := self.missing(missing):
                raise HubError(f"{failure} The cache lacks {', '.join(left)}.", failure.kind) from None

    def tensor_names(self, name: str) -> list[str]:
        """Reads only the start of a safetensors file on the Hub. Returns [] if there is no such file, or no network."""
        if (names := self._noted("tensors")) is not None or name not in self.files():
            return names or []
        api = huggingface_hub.HfApi()
        try:
            header = _ask(
                lambda: api.parse_safetensors_file_metadata(self.repo, name, revision=self.commit),
                *(self.repo, self.commit, self._patience),
            )
            names = list(header.tensors)
        except HubError as failure:
            if failure.kind != "unreachable":  # to guess now would give this process another model than the others
                raise
            names = []  # `plan` can go by the config alone, and a server will fail to get the weights
        self.note("tensors", names)
        return names

    def note(self, subject: str, value: Any) -> None:
        """Remembers a fact about the commit. An empty one is a guess, and is kept only in this process."""
        _notes()[self._note_file(subject)] = value
        if value:
            _write(self._note_file(subject), json.dumps(value))

    def _noted(self, subject: str) -> Any:
        with suppress(ValueError):
            return json.loads(_read(self._note_file(subject)))
        return _notes().get(self._note_file(subject))

    def _note_file(self, subject: str) -> Path:
        return self.folder.parents[1] / "qwen2vl" / f"{self.commit}.{subject}.json"


@cache
def _notes() -> dict[Path, Any]:
    """This process's own copy, since the cache may be read-only."""
    return {}


def _root(repo: str) -> Path:
    if not _REPOSITORY.fullmatch(repo):
        raise SetupError(f"{repo} is not a folder, nor a Hub id, which has the form OWNER/NAME.")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / "--".join(["models", *repo.split("/")])


def _describe(repo: str, revision: str, patience: float | None) -> tuple[str, dict[str, int]]:
    """Returns the commit and the sizes of its files."""

    def attempt() -> tuple[str, dict[str, int]]:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = huggingface_hub.HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=timeout)
        if not (info.sha and _COMMIT.fullmatch(info.sha)):
            raise HubError(f"{constants.ENDPOINT} named no commit for {repo}. Check HF_ENDPOINT.")
        return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or []}

    return _ask(attempt, repo, revision, patience)


def _ask(attempt: Callable[[], T], repo: str, revision: str, patience: float | None) -> T:
    _require_online(repo)
    return Retries(repo, revision, patience).call(attempt)


def _require_online(repo: str) -> None:
    if constants.HF_HUB_OFFLINE:
        raise HubError(
            f"{repo} is not a folder, nor wholly in the cache {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE forbids "
            "a download.",
            "unreachable",
        )


def _read(path: Path) -> str:
    with suppress(OSError, ValueError):
        return path.read_text().strip()
    return ""


def _write(path: Path, text: str) -> None:
    """Other processes see the old text or the new. A read-only cache is left as it is."""
    if _read(path) != text:
        with suppress(OSError):
            write_whole(path, text.encode())
