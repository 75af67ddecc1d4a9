"""Models on the Hugging Face Hub: a profile from their headers alone, or a copy of the weights."""

import glob
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from moeplace import _native, extras
from moeplace._native import CheckpointError, ModelProfile

_MODEL_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?")
_FILE_ENDINGS = (".json", ".safetensors", ".gguf")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# Most safetensors headers fit in the first request. A GGUF header holds the vocabulary.
_FIRST_BYTES, _GROWTH = 1 << 18, 8
_MOST_BYTES = 200 << 20
_THREADS, _TIMEOUT_SECONDS = 16, 15

_Start = tuple[str, int, bytes]
"""A file's name, its size, and its first bytes."""


def is_model_id(text: str) -> bool:
    """Whether `text` looks like `owner/name`, or `owner/name/file.gguf`."""
    found = _MODEL_ID.fullmatch(text)
    return found is not None and not found[1].endswith(_FILE_ENDINGS)


def load_profile(source: str) -> ModelProfile | None:
    """None if `source` is no model id. Without a network, a downloaded copy serves."""
    if not is_model_id(source):
        return None
    extras.require("hub", f"{source!r} is no path here, and reading it from the Hub")
    owner, name, *file = source.split("/", 2)
    repository = _Repository(f"{owner}/{name}")
    try:
        with explained(source):
            return repository.profile(source, *file)
    except _UnreachableError:
        if (copy := repository.cached(*file)) is None:
            raise
        return ModelProfile.load(copy).replace(name=source)


def local_copy(source: str | os.PathLike[str]) -> Path:
    """The path itself, or if it is a model id and no path here, that of its downloaded weights."""
    if not isinstance(source, str) or os.path.lexists(source) or not is_model_id(source):
        return Path(source)
    extras.require("hub", f"{source!r} is no path here, and downloading it from the Hub")
    from huggingface_hub import list_repo_files, snapshot_download

    owner, name, *file = source.split("/", 2)
    with explained(source):
        if not file:
            patterns = ["config.json", "generation_config.json", _INDEX, "model*.safetensors"]
            folder = Path(snapshot_download(source, allow_patterns=patterns))
            if any(folder.glob("*.safetensors")):
                return folder
        names = _native.choose_files(source, set(file or list_repo_files(source)))
        wanted = (
            ["*.safetensors", *names]
            if names[0].endswith(".json")
            else list(map(glob.escape, names))
        )
        return Path(snapshot_download(f"{owner}/{name}", allow_patterns=wanted), names[0])


class _UnreachableError(CheckpointError):
    pass


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turns the Hub client's errors into one line that says what to do."""
    from huggingface_hub import errors

    # The client's HTTP library differs between its versions. Its errors all derive from this.
    http_error = errors.HfHubHTTPError.__mro__[1]
    try:
        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            # A download hides the Hub's answer behind its failure to find a copy.
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise error.__cause__ from None
            raise
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if isinstance(error, errors.GatedRepoError):
            cause = "it is gated: accept its terms on its page, then run `hf auth login`"
        elif status in (401, 403, 404):
            cause = (
                f"it is no path here, and the Hub has no such model for you ({status}): check the "
                "name; if it is private, run `hf auth login`"
            )
        else:
            raise _UnreachableError(f"{source}: the Hub answered {status}; try again") from error
        raise CheckpointError(f"{source}: {cause}") from error
    except (http_error, ConnectionError, errors.LocalEntryNotFoundError) as error:  # type: ignore[misc]
        cause = next(iter(str(error).splitlines()), "")[:100] or type(error).__name__
        raise _UnreachableError(
            f"{source}: it is no path here, and the Hub cannot be reached ({cause}): check the "
            "network, or give a local copy"
        ) from error


class _Repository:
    def __init__(self, name: str) -> None:
        self.name = name

    def profile(self, source: str, file: str | None = None) -> ModelProfile:
        if file:
            return self._from_files(source, None, _native.choose_files(source, {file}))
        # The usual names are tried at once, which saves asking for a list.
        with ThreadPoolExecutor() as threads:
            config, index = threads.map(self._whole, ["config.json", _INDEX])
        if index is not None:
            return self._from_files(source, config, self._shards(index))
        if single := self._header(_SINGLE):
            return _native.profile_from_headers(source, config, [single])

        from huggingface_hub import list_repo_files

        names = set(list_repo_files(self.name))
        if config is not None and not any(name.endswith(_FILE_ENDINGS[1:]) for name in names):
            return _native.profile_from_headers(source, config, [])
        files = _native.choose_files(source, names)
        if files[0].endswith(".json"):
            files = self._shards(self._whole(files[0]) or b"")
        return self._from_files(source, config, files)

    def cached(self, file: str = "config.json") -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, file)
        return Path(path) if isinstance(path, str) else None

    def _from_files(self, source: str, config: bytes | None, names: list[str]) -> ModelProfile:
        with ThreadPoolExecutor(_THREADS) as threads:
            headers = list(threads.map(self._header, names))
        if None in headers:
            raise CheckpointError(f"{self.name}: it has no file {names[headers.index(None)]!r}")
        return _native.profile_from_headers(source, config, list(filter(None, headers)))

    def _shards(self, index: bytes) -> list[str]:
        try:
            return sorted(set(map(str, json.loads(index)["weight_map"].values())))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{self.name}: its index is damaged: {error!r}") from error

    def _whole(self, file: str) -> bytes | None:
        start = self._start(file, _MOST_BYTES)
        return start[2] if start else None

    def _header(self, file: str) -> _Start | None:
        count = _FIRST_BYTES
        while (start := self._start(file, count)) and _native.header_goes_on(*start[1:]):
            if count >= _MOST_BYTES:
                raise CheckpointError(f"{self.name}: the header of {file!r} does not end")
            stated = 8 + int.from_bytes(start[2][:8], "little") if file.endswith("tensors") else 0
            count = min(stated if stated > count else count * _GROWTH, _MOST_BYTES)
        return start

    def _start(self, file: str, count: int) -> _Start | None:
        """At most `count` bytes, even from a mirror that ignores ranges. None if it is absent."""
        from huggingface_hub import errors, get_session, hf_hub_url, utils

        url = hf_hub_url(self.name, file)
        headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        headers |= utils.build_hf_headers(library_name="moeplace")  # type: ignore[attr-defined]
        with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as reply:
            try:
                utils.hf_raise_for_status(reply)  # type: ignore[attr-defined]
            except errors.HfHubHTTPError as error:
                if reply.status_code != 404 or isinstance(error, errors.RepositoryNotFoundError):
                    raise
                return None
            data = bytearray()
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) > count:
                    break
        size = reply.headers.get("Content-Range", "").partition("/")[2]
        size = size or reply.headers.get("Content-Length", "")
        return f"{self.name}/{file}", int(size) if size.isdecimal() else len(data), bytes(data)
