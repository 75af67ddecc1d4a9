"""Copies of a model's files, in the Hub client's cache. The client shows the progress."""

import glob
import os
from pathlib import Path

from moeplace import _native
from moeplace.hub.address import Address, is_remote
from moeplace.hub.errors import UnreachableError, explained

_BESIDE_WEIGHTS = [
    *("*config.json", "*token*.json", "*.jinja", "chat_template.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken"),
]


def local_copy(source: str | os.PathLike[str]) -> Path:
    """The path itself, or for a model on the Hub, that of its folder or its first GGUF file."""
    if not is_remote(source):
        return Path(source)
    model = Address.parse(os.fspath(source))
    try:
        return _download(model)
    except UnreachableError:
        if (copy := downloaded(model)) is None:
            raise
        return copy


def config_file(source: str) -> Path:
    """The `config.json` of a model on the Hub, without its weights."""
    model = Address.parse(source)
    from huggingface_hub import hf_hub_download

    with explained(model):
        name = f"{model.folder}config.json"
        return Path(hf_hub_download(model.repository, name, revision=model.revision))


def listed(model: Address) -> set[str]:
    """The paths of the files in the model's folder, from there."""
    from huggingface_hub import list_repo_files

    paths = list_repo_files(model.repository, revision=model.revision)
    return {path.removeprefix(model.folder) for path in paths if path.startswith(model.folder)}


def chosen(model: Address, names: set[str]) -> list[str]:
    """Of the `names` in its folder: that of the model's index, or else those of its shards."""
    return _native.choose_files(str(model), {model.file} if model.file else names, model.tag)


def downloaded(model: Address) -> Path | None:
    """What `local_copy` gave earlier, found without the network."""
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot = snapshot_download(
            model.repository, revision=model.revision, local_files_only=True, allow_patterns=[]
        )
        folder = Path(snapshot, model.folder)
        names = {str(path.relative_to(folder)) for path in folder.rglob("*")}
        entry = _entry(model, folder, chosen(model, names)[0])
    except (errors.LocalEntryNotFoundError, _native.CheckpointError):
        return None
    return entry if entry.exists() else None


def _entry(model: Address, folder: Path, first: str) -> Path:
    return folder / first if model.file or first.lower().endswith(".gguf") else folder


def _download(model: Address) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(names: list[str], patterns: list[str]) -> Path:
        patterns = [
            glob.escape(model.folder) + end for end in (*map(glob.escape, names), *patterns)
        ]
        snapshot = snapshot_download(
            model.repository, revision=model.revision, allow_patterns=patterns
        )
        return Path(snapshot, model.folder)

    with explained(model):
        names = chosen(model, set() if model.file else listed(model))
        if names[0].lower().endswith(".gguf"):
            return fetch(names, []) / names[0]
        folder = fetch(names + _native.SMALL_FILES, _BESIDE_WEIGHTS)
        if names[0].endswith(".json"):
            index = (folder / names[0]).read_bytes()
            fetch([name for name, _ in _native.indexed_shards(str(model), index)], [])
        return _entry(model, folder, names[0])
