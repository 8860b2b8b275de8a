"""One commit of a model on the hub, and its place in the hub client's cache."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from huggingface_hub import constants, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects
from huggingface_hub.utils.tqdm import tqdm

from eyrie.models.errors import CheckpointError, first_line

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
# Patterns for the hub's client, in which `*` matches a slash too.
_SMALL_FILES = ["*.json", "chat_template.jinja", NAMED_TEMPLATES, "merges.txt", "tokenizer.model"]
_IN_SUBFOLDERS = "*/*.json"
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)

Header = dict[str, tuple[str, list[int]]]  # each tensor's type, as safetensors names it, and shape


@dataclass(frozen=True)
class Snapshot:
    """It is valid on any node, wherever that node keeps its cache."""

    name: str
    commit: str
    file_sizes: Mapping[str, int] = field(compare=False, repr=False)
    # The answers so far. They travel with a plan, so that its workers need not ask again.
    headers: dict[str, Header | CheckpointError] = field(
        default_factory=dict, compare=False, repr=False
    )
    # The branch, tag or commit that was asked for.
    revision: str = field(default=constants.DEFAULT_REVISION, compare=False)

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> Self:
        """The commit of `revision`, or the newest, with all but its weights downloaded."""
        at = f" at revision {revision!r}" if revision else ""
        with explaining_failure(f"cannot load {name!r}{at}: it is not a folder"):
            folder = _download_small_files(name, revision)
        try:
            listing = get_cached_repo_tree(name, revision=folder.name)
        except CachedRepoTreeNotFoundError:  # offline, with a cache that another program filled
            sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        else:
            sizes = {file.path: file.size for file in listing}
        return cls(name, folder.name, sizes, revision=revision or constants.DEFAULT_REVISION)

    @property
    def cache_folder(self) -> Path:
        """The folder for all of this model's commits."""
        cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        return cache / repo_folder_name(repo_id=self.name, repo_type="model")

    @property
    def folder(self) -> Path:
        return self.cache_folder / "snapshots" / self.commit

    def fetch_small_files(self) -> None:
        """Do on this node what `find` did on another. It asks for nothing if they are all here."""
        wanted = filter_repo_objects(
            self.file_sizes, allow_patterns=_SMALL_FILES, ignore_patterns=_IN_SUBFOLDERS
        )
        if all((self.folder / name).exists() for name in wanted):
            return
        with explaining_failure(f"this node lacks the config files of {self.name}"):
            _download_small_files(self.name, self.commit)
        if self.revision == self.commit:
            return
        # A later replica may start on this node, and offline only the branch leads to the commit.
        branch = self.cache_folder / "refs" / self.revision
        with suppress(OSError):
            branch.parent.mkdir(parents=True, exist_ok=True)
            with branch.open("x") as file:
                file.write(self.commit)


class HubFile(NamedTuple):
    """A file of weights on the hub, which this node may or may not have."""

    snapshot: Snapshot
    filename: str

    @property
    def path(self) -> Path:
        return self.snapshot.folder / self.filename

    @property
    def num_bytes(self) -> int:
        return self.snapshot.file_sizes.get(self.filename, 0)

    def __str__(self) -> str:
        return f"{self.filename} of {self.snapshot.name}"


@contextmanager
def explaining_failure(lack: str) -> Iterator[None]:
    """`lack` says why the hub is needed. The error adds why that did not help."""
    try:
        yield
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise CheckpointError(f"{lack}, {_explain(error)}") from None


def _explain(error: Exception) -> str:
    match error:
        case HFValidationError():
            return "nor a hub name such as owner/model"
        case GatedRepoError():
            return "and the model is gated; accept its terms on the hub and set HF_TOKEN"
        case RevisionNotFoundError():
            return "and the hub has no such branch, tag or commit of it"
        case RepositoryNotFoundError():
            return "and the hub has no such model (a private one needs HF_TOKEN)"
        case OSError() if error.errno in _WRITE_ERRORS:
            return (
                f"and {constants.HF_HUB_CACHE} cannot be written ({error.strerror}); "
                "make room there, or set HF_HOME to another folder"
            )
    if constants.HF_HUB_OFFLINE:
        return "and HF_HUB_OFFLINE is set, so it cannot be downloaded"
    return f"and the hub did not supply it ({first_line(error.__cause__ or error)})"


class _LateBar(tqdm):
    """Files that are cached already need no progress bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]


def _download_small_files(name: str, revision: str | None) -> Path:
    return Path(
        snapshot_download(
            name,
            revision=revision,
            allow_patterns=_SMALL_FILES,
            ignore_patterns=_IN_SUBFOLDERS,
            tqdm_class=_LateBar,
        )
    )
