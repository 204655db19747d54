"""The files of a transformers or timm model, in a folder or on the Hub.

Libraries are only ever given a local folder whose safetensors files are known to exist. So nothing
is unpickled, and transformers never asks its hosted service to convert a repository's weights.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from univ_ray.errors import InputError, some
from univ_ray.models.hub import NotOnTheHubError, Snapshot, find_snapshot, split_commit
from univ_ray.storage import Location

CONFIG, WEIGHTS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer\w*|special_tokens_map|added_tokens|vocab|merges)\.(json|txt)|[^/]+\.(model|codes)"
)
_TOKENIZER_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
_PICKLES = (".bin", ".pt", ".pth", ".pth.tar", ".ckpt", ".pkl")
_OTHER_FORMATS = (".onnx", ".h5", ".keras", ".msgpack", ".tflite", ".pb", ".gguf", ".npz")
_WEIGHT_SUFFIXES = (".safetensors", *_PICKLES, *_OTHER_FORMATS)
_HOW_TO_SAVE = (
    "Load it in your own code, save it with transformers' `save_pretrained` or timm's "
    "`save_for_hf(model, FOLDER, safe_serialization=True)`, and give that folder."
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    files: Collection[str]
    snapshot: Snapshot | None = None  # None for a user's folder

    @classmethod
    def find(cls, name: str) -> Checkpoint:
        """Open a folder, or else a Hub repository. Nothing is downloaded yet."""
        if is_model_folder(name):
            if (where := Location.of(name)).scheme:
                raise InputError(f"{where}: its library reads only local folders. Copy it here.")
            folder = Path(where.path)
            return cls(name, folder, {file.name for file in folder.iterdir() if file.is_file()})
        refuse_other_weights(name)
        if looks_like_path(name):
            raise InputError(f"{name}: no folder with a {CONFIG} there. Check the path.")
        try:
            snapshot = find_snapshot(name)
        except NotOnTheHubError as error:
            raise InputError(
                f"{name}: not a folder with a model, and it cannot be loaded from the Hugging Face "
                f"Hub ({error}). Check the name and the network."
            ) from None
        return cls(name, snapshot.folder, snapshot.files, snapshot)

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files

    @property
    def is_timm(self) -> bool:
        config = self.read_json(CONFIG) if CONFIG in self.files else {}
        return "architecture" in config and config.get("model_type") in (None, "timm_wrapper")

    @property
    def tokenizer_files(self) -> list[str]:
        return [file for file in self.files if _TOKENIZER_FILE.fullmatch(file)]

    @property
    def has_vocabulary(self) -> bool:
        """Whether it has a tokenizer. From its settings alone, one would know no word."""
        return bool(set(self.tokenizer_files) - _TOKENIZER_SETTINGS)

    def base(self) -> Checkpoint:
        """Find the model that its adapter changes: the one beside it, else the one it names."""
        if CONFIG in self.files and {WEIGHTS, SHARD_INDEX} & {*self.files}:
            return self
        name = self.read_json(ADAPTER_CONFIG).get("base_model_name_or_path")
        remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
        if not name:
            raise InputError(f"{self.name}: this adapter names no base model. {remedy}")
        try:
            base = Checkpoint.find(name)
        except InputError as error:
            raise InputError(
                f"{self.name}: this adapter's base model is missing. {error} {remedy}"
            ) from None
        if base.is_adapter and not {WEIGHTS, SHARD_INDEX} & {*base.files}:
            raise InputError(f"{self.name}: this adapter's base, {name}, has no weights. {remedy}")
        return base

    def identity(self) -> dict[str, Any]:
        """Give what its weights depend on: a Hub model's commit, or a folder's content."""
        identity: dict[str, Any]
        if self.snapshot:
            identity = {"name": self.snapshot.repo, "commit": self.commit}
        else:
            folder = Location.of(self.folder)
            identity = {"files": {file: hash_file(folder / file) for file in sorted(self.files)}}
        if self.is_adapter:
            base = self.base()
            identity["base"] = None if base.folder == self.folder else base.identity()
        return identity

    def fetch(self, file: str) -> Path:
        """Give a file's local path, downloading it if need be."""
        if file not in self.files:
            raise InputError(f"{self.name}: it has no {file}. {self._remedy('Copy it there.')}")
        return self.snapshot.download(file) if self.snapshot else self.folder / file

    def read_json(self, file: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(content := json.loads(self.fetch(file).read_bytes()), dict):
                return content
        raise InputError(f"{self.name}: its {file} is damaged. Save or copy it again.")

    def fetch_settings(self, tokenizer: bool = False) -> Path:
        """Give its folder, with the settings of the model and of its preprocessing in it."""
        settings = [file for file in (CONFIG, *PROCESSOR_FILES) if file in self.files]
        for file in settings + (self.tokenizer_files if tokenizer else []):
            self.fetch(file)
        return self.folder

    def weight_files(self, file: str = WEIGHTS) -> list[str]:
        """List the safetensors file or its shards, and refuse a model that has neither."""
        if file in self.files:
            return [file]
        if (index := f"{file}.index.json") in self.files:
            return sorted(set(self.read_json(index)["weight_map"].values()))
        others = sorted(
            name
            for name in self.files
            if name.endswith(_WEIGHT_SUFFIXES) and name != "training_args.bin"
        )
        cause = f"it has no {file}" + (f", only {some(others, 3)}" if others else "")
        if any(name.endswith(_PICKLES) for name in others):
            cause += ". Pickled weights can run code, so they are never loaded"
        raise InputError(f"{self.name}: {cause}. {self._remedy(_HOW_TO_SAVE)}")

    def fetch_weights(self, file: str = WEIGHTS) -> list[Path]:
        paths = [self.fetch(name) for name in self.weight_files(file)]
        for path in paths:
            with path.open("rb") as stream:
                if stream.read(23) == b"version https://git-lfs":
                    raise InputError(f"{path}: only a pointer to weights. Run `git lfs pull`.")
        if self.snapshot:
            self.snapshot.keep_for_offline_use()
        return paths

    def _remedy(self, usual: str) -> str:
        if self.snapshot and self.snapshot.hub_error:
            return (
                f"The Hub did not answer ({self.snapshot.hub_error}), so only the cached files are "
                "known. Check the network."
            )
        return usual


def pin(name: str) -> str:
    """Add its commit to a Hub model's name, so that workers and later runs load the same files."""
    commit = Checkpoint.find(name).commit
    return f"{split_commit(name)[0]}@{commit}" if commit else name


def is_model_folder(name: str) -> bool:
    """Say whether transformers, timm or peft saved a model there."""
    folder = Location.of(name)
    return folder.is_dir() and any((folder / file).exists() for file in (CONFIG, ADAPTER_CONFIG))


def looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1


def refuse_other_weights(name: str) -> None:
    """If the name is a file of weights or a training's output folder, say why it is no model."""
    where = Location.of(name)
    if where.is_dir():
        entries = [info.base_name for info in where.entries()]
        steps = [entry for entry in entries if re.fullmatch(r"checkpoint-\d+", entry)]
        steps.sort(key=lambda entry: -int(entry.partition("-")[2]))
        if folders := [f"{name.rstrip('/')}/{step}" for step in steps]:
            raise InputError(
                f"{name}: a training's output, with checkpoints but no final model. "
                f"Choose from {some(folders)}."
            )
        # A bare name may be a library's model, beside a folder that happens to share it.
        weights = [entry for entry in entries if entry.endswith(_WEIGHT_SUFFIXES)]
        if weights and "/" in name and "models" not in entries:
            raise InputError(
                f"{name}: it has {some(weights, 3)}, but no {CONFIG} or model.json that names the "
                f"architecture and the preprocessing. {_HOW_TO_SAVE}"
            )
    elif where.exists() and name.lower().endswith((*_WEIGHT_SUFFIXES, ".json")):
        if is_model_folder(where.parent.uri) or (where.parent / "model.json").exists():
            raise InputError(
                f"{name}: one file does not give both the architecture and the weights. "
                f"Give the model's folder, {where.parent}."
            )
        if name.lower().endswith(_OTHER_FORMATS):
            raise InputError(
                f"{name}: a {where.name.rpartition('.')[2].upper()} file is no PyTorch "
                "architecture that can be loaded. Give the model that it was exported from, or "
                "compute its features yourself and give them to `univ-ray linear`."
            )
        pickled = ", and pickles are never loaded" if name.lower().endswith(_PICKLES) else ""
        raise InputError(
            f"{name}: a file of weights names neither its architecture nor its preprocessing"
            f"{pickled}. {_HOW_TO_SAVE}"
        )


@contextlib.contextmanager
def explain_failure(name: str) -> Iterator[None]:
    """Turn whatever a model library raises into an InputError that keeps its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Several libraries and their HTTP clients, each with its own types.
        cause = " ".join(str(error).split())[:300]
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name}: it needs its repository's own code, which is never run. Choose another "
                "model, or compute its features yourself and give them to `univ-ray linear`."
            ) from None
        remedy = "that its files are whole" if is_model_folder(name) else "the name and the network"
        raise InputError(
            f"{name}: it cannot be loaded ({type(error).__name__}: {cause}). Check {remedy}."
        ) from error


def hash_file(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
