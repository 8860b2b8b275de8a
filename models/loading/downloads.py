"""Downloads the shards that this node lacks, and checks beforehand that its disk has room."""

import io
import shutil
import sys
from collections.abc import Collection, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from huggingface_hub import constants, hf_hub_download
from tqdm import tqdm

from eyrie.models.errors import CheckpointError
from eyrie.models.loading.hub import Shard, explaining_failure

_NUM_THREADS = 8
_REPORT_INTERVAL_S = 10.0


def check_disk(shards: Iterable[Shard], node: str = "this machine") -> None:
    if not (missing := _missing(shards)):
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


def download(shards: Iterable[Shard]) -> None:
    """Workers on one node may ask for the same shard at once. The hub's client fetches it once."""
    if not (missing := _missing(shards)):
        return
    names, total = _names(missing), _gib(_size(missing))
    count = f"{len(missing)} shard{'s' * (len(missing) > 1)}"
    print(f"Downloading {total} of {names}, in {count}", flush=True)
    has_bars = sys.stderr.isatty()
    transfers = [_Transfer(shard, has_bars) for shard in missing]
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
        pool.shutdown(wait=False, cancel_futures=True)  # a failure does not wait for other shards


class _Transfer:
    """One shard's download. The hub's client tells its progress only to progress bars."""

    def __init__(self, shard: Shard, shows_bars: bool) -> None:
        self._shard, self._shows_bars = shard, shows_bars
        self._hidden_bars: list[tqdm[Any]] = []

    def run(self) -> None:
        _ask_hub(self._shard, tqdm_class=None if self._shows_bars else self._make_hidden_bar)

    @property
    def bytes_done(self) -> int:
        if self._shard.path.exists():
            return self._shard.num_bytes
        return int(max((bar.n for bar in self._hidden_bars), default=0))

    def _make_hidden_bar(self, **options: Any) -> "tqdm[Any]":
        self._hidden_bars.append(bar := tqdm(**options, file=io.StringIO()))
        return bar


def _bytes_to_download(shard: Shard) -> int:
    return shard.num_bytes if _ask_hub(shard, dry_run=True).will_download else 0


def _ask_hub(shard: Shard, **options: Any) -> Any:
    snapshot, filename = shard
    with explaining_failure(f"this node lacks {shard}"):
        return hf_hub_download(snapshot.name, filename, revision=snapshot.commit, **options)


def _missing(shards: Iterable[Shard]) -> list[Shard]:
    return sorted({shard for shard in shards if not shard.path.exists()}, key=str)


def _size(shards: Collection[Shard]) -> int:
    return sum(shard.num_bytes for shard in shards)


def _names(shards: Collection[Shard]) -> str:
    return " and ".join(sorted({shard.snapshot.name for shard in shards}))


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
