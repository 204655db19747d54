"""A repository of the Hugging Face Hub at one commit, from the network or from the Hub's cache."""

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from univ_ray.terminal import say

_TIMEOUT_SECONDS = 3
_ANNOUNCED_BYTES = 2**24


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    files: frozenset[str]
    is_latest: bool = False
    hub_error: str = ""  # why the Hub did not answer; `files` are then only the cached ones

    @property
    def folder(self) -> Path:
        """Where its files lie once they are downloaded."""
        return _cache_folder(self.repo) / "snapshots" / self.commit

    def download(self, file: str) -> Path:
        """Give a file's path in the Hub's cache. A large download is announced, with progress."""
        from huggingface_hub import hf_hub_download

        download = functools.partial(hf_hub_download, self.repo, file, revision=self.commit)
        if (self.folder / file).exists():
            return Path(download())
        size = hf_hub_download(self.repo, file, revision=self.commit, dry_run=True).file_size or 0
        if size < _ANNOUNCED_BYTES:
            return Path(download())
        from tqdm import tqdm

        amount = f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"
        say(f"Downloading {amount} of {self.repo}, once, into {self.folder}", stderr=True)
        # A bar of its own: transformers' bars are off, and with them the Hub's.
        return Path(download(tqdm_class=tqdm))

    def keep_for_offline_use(self) -> None:
        """Point the cache's `main` at this commit, which a download by commit does not do."""
        from huggingface_hub import resolve_revision

        if self.is_latest and _cached_commit(self.repo) != self.commit:
            resolve_revision(self.repo)


class NotOnTheHubError(Exception):
    """Neither the Hub nor its cache has the repository. The message is the Hub's error."""


def find_snapshot(name: str) -> Snapshot:
    """Find `OWNER/NAME@COMMIT`, or the latest commit of `OWNER/NAME`."""
    repo, commit = split_commit(name)
    snapshot = _ask_hub(repo, None)
    if commit and commit != snapshot.commit:
        snapshot = _ask_hub(repo, commit)
    if not snapshot.files:
        raise NotOnTheHubError(snapshot.hub_error or "the repository is empty")
    return snapshot


def split_commit(name: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.+)@([0-9a-f]{40})", name)
    return (match[1], match[2]) if match else (name, None)


@functools.cache
def _ask_hub(repo: str, commit: str | None) -> Snapshot:
    """Ask once a process, so that a job sees one commit. With no answer, use the cache at once."""
    from huggingface_hub import model_info

    try:
        info = model_info(repo, revision=commit, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # Offline mode, the HTTP client and the Hub each have their types.
        commit = commit or _cached_commit(repo)
        cached = (_cache_folder(repo) / "snapshots" / commit).glob("*") if commit else ()
        files = frozenset(file.name for file in cached if file.is_file())
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        return Snapshot(repo, commit, files, hub_error=cause)
    files = frozenset(file.rfilename for file in info.siblings or ())
    return Snapshot(repo, str(info.sha), files, is_latest=commit is None)


def _cache_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _cached_commit(repo: str) -> str:
    with contextlib.suppress(OSError):
        return (_cache_folder(repo) / "refs" / "main").read_text().strip()
    return ""
