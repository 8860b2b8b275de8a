"""Downloads the files that this node lacks, and checks beforehand that its disk has room."""

import io
import shutil
import sys
from collections.abc import Collection, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from huggingface_hub import constants, hf_hub_download
from tqdm import tqdm

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.hub import HubFile, explaining_failure

_NUM_THREADS = 8
_REPORT_INTERVAL_S = 10.0


def check_disk(files: Iterable[HubFile], node: str = "this machine") -> None:
    if not (missing := _missing(files)):
        return
    folder = next(folder for folder in missing[0].path.parents if folder.exists())
    free_bytes = shutil.disk_usage(folder).free
    if _size(missing) <= free_bytes:
        return
    # A new commit mostly has the files of the last one, and those are linked and not downloaded.
    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        needed_bytes = sum(pool.map(_bytes_to_download, missing))
    if needed_bytes > free_bytes:
        raise CheckpointError(
            f"{node} has {_gib(free_bytes)} of disk free in {constants.HF_HUB_CACHE}, but must "
            f"download {_gib(needed_bytes)} of {_names(missing)}; make room, set HF_HOME to a "
            "folder on a larger disk, use more nodes, or use a quantised checkpoint"
        )


def download(files: Iterable[HubFile]) -> None:
    """Workers on one node may ask for the same file at once. The hub's client fetches it once."""
    if not (missing := _missing(files)):
        return
    names, total = _names(missing), _gib(_size(missing))
    count = f"{len(missing)} file{'s' * (len(missing) > 1)}"
    print(f"Downloading {total} of {names}, in {count}", flush=True)
    has_bars = sys.stderr.isatty()
    transfers = [_Transfer(file, has_bars) for file in missing]
    pool = ThreadPoolExecutor(_NUM_THREADS)
    try:
        pending = {pool.submit(transfer.run) for transfer in transfers}
        while pending:
            ended, pending = wait(pending, _REPORT_INTERVAL_S, FIRST_EXCEPTION)
            for future in ended:
                future.result()
            if not has_bars:
                done = _gib(sum(transfer.bytes_done for transfer in transfers))
                print(f"Downloaded {done} of {total}", flush=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a failure does not wait for other files


class _Transfer:
    """One file's download. The hub's client tells its progress only to progress bars."""

    def __init__(self, file: HubFile, shows_bars: bool) -> None:
        self._file, self._shows_bars = file, shows_bars
        self._hidden_bars: list[tqdm[Any]] = []

    def run(self) -> None:
        _ask_hub(self._file, tqdm_class=None if self._shows_bars else self._make_hidden_bar)

    @property
    def bytes_done(self) -> int:
        if self._file.path.exists():
            return self._file.num_bytes
        return int(max((bar.n for bar in self._hidden_bars), default=0))

    def _make_hidden_bar(self, **options: Any) -> "tqdm[Any]":
        self._hidden_bars.append(bar := tqdm(**options, file=io.StringIO()))
        return bar


def _bytes_to_download(file: HubFile) -> int:
    return file.num_bytes if _ask_hub(file, dry_run=True).will_download else 0


def _ask_hub(file: HubFile, **options: Any) -> Any:
    snapshot, filename = file
    with explaining_failure(f"this node lacks {file}"):
        return hf_hub_download(snapshot.name, filename, revision=snapshot.commit, **options)


def _missing(files: Iterable[HubFile]) -> list[HubFile]:
    return sorted({file for file in files if not file.path.exists()}, key=str)


def _size(files: Collection[HubFile]) -> int:
    return sum(file.num_bytes for file in files)


def _names(files: Collection[HubFile]) -> str:
    return " and ".join(sorted({file.snapshot.name for file in files}))


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
