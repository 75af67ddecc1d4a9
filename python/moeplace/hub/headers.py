"""Builds the profile of a model on the Hub from its files' headers, using HTTP range requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from moeplace import _native
from moeplace._native import CheckpointError, ModelProfile
from moeplace.hub.address import Address
from moeplace.hub.download import choose_files, configured_weights, find_download, list_files
from moeplace.hub.errors import UnreachableError, translate_errors

_CONFIG, _INDEX, _SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_WEIGHTS = ".safetensors", ".gguf"
# Most safetensors headers fit in the first request. A GGUF header holds the vocabulary.
_FIRST_BYTES, _GROWTH = 1 << 18, 8
_MAX_HEADER_BYTES = 200 << 20
_THREADS, _TIMEOUT_SECONDS, _RETRIES = 16, 15, 3

_FileStart = tuple[str, int, bytes]
"""A file's name, its size, and its first bytes."""


def load_profile(source: str) -> ModelProfile:
    """Returns the profile of a model on the Hub, without downloading its weights.

    The profile's name has the form `owner/name[@revision][/path]`, and for a GGUF model it ends in
    the first file. If the Hub cannot be reached, an earlier download is used.
    """
    return _load(Address.parse(source), for_mlx=False)


def load_mlx_profile(source: str) -> ModelProfile:
    """Like `load_profile`, for the files that mlx-lm loads, if the model has any."""
    return _load(Address.parse(source), for_mlx=True)


def _load(model: Address, for_mlx: bool) -> ModelProfile:
    try:
        with translate_errors(model), ThreadPoolExecutor(_THREADS) as threads:
            return _Reader(model, threads, for_mlx).profile()
    except UnreachableError:
        if (copy := find_download(model, for_mlx)) is None:
            raise
        load = ModelProfile._load_for_mlx if for_mlx else ModelProfile.load
        return load(copy).replace(name=str(model))


class _Reader:
    def __init__(self, model: Address, threads: ThreadPoolExecutor, for_mlx: bool) -> None:
        self._model, self._threads, self._for_mlx = model, threads, for_mlx
        self._folder_address = model._replace(path=model.folder.rstrip("/"), tag=None)
        self._small_files: dict[str, bytes] = {}

    def profile(self) -> ModelProfile:
        model = self._model
        is_gguf = model.tag or model.path.endswith(".gguf")
        # Request the usual file names in parallel, which usually saves listing the repository.
        if not is_gguf:
            wanted = [name for name in _native.SMALL_FILES if not (model.file and name == _INDEX)]
            found = zip(wanted, self._threads.map(self._fetch_whole, wanted), strict=True)
            self._small_files = {name: data for name, data in found if data is not None}
        if model.file:
            return self._from_shards(choose_files(model, set()))
        if (name := model.path.rpartition("/")[2]).endswith(
            ".json"
        ) and name not in _native.SMALL_FILES:
            if (data := self._fetch_whole(name)) is None:
                raise CheckpointError(f"{self._folder_address}: it has no file {name!r}")
            if b'"weight_map"' not in data:
                self._small_files[_CONFIG] = data
                return self._from_starts([])
            self._small_files[_INDEX] = data
        elif files := self._engines_files():
            return self._from_shards(files)
        is_single = _INDEX not in self._small_files and not is_gguf
        if is_single and (single := self._fetch_header(_SINGLE)):
            return self._from_starts([single])
        names = list_files(model)
        if _CONFIG in self._small_files and not any(name.endswith(_WEIGHTS) for name in names):
            self._small_files.pop(_INDEX, None)
            return self._from_starts([])
        if _INDEX not in self._small_files:
            if not (files := choose_files(model, names))[0].endswith(".json"):
                return self._from_shards(files)
            self._small_files[_INDEX] = self._fetch_whole(files[0]) or b""
        index = self._small_files[_INDEX]
        return self._from_shards(_native.indexed_shards(str(model), index, names, False))

    def _engines_files(self) -> list[str]:
        """The shards that mlx-lm's pattern or transformers' `transformers_weights` select."""
        model, config = self._model, self._small_files.get(_CONFIG, b"")
        if self._for_mlx and not model.tag:
            with suppress(CheckpointError):
                return _native.mlx_files(str(model), list_files(model))
        # Only a configuration with this key is worth listing the repository for.
        if b'"transformers_weights"' not in config:
            return []
        if (name := configured_weights(model, names := list_files(model), config)) is None:
            return []
        self._small_files.pop(_INDEX, None)
        if not name.endswith(".json"):
            return [name]
        index = self._small_files[_INDEX] = self._fetch_whole(name) or b""
        return _native.indexed_shards(str(model), index, names, True)

    def _from_starts(self, starts: list[_FileStart]) -> ModelProfile:
        return _native.profile_from_headers(
            str(self._folder_address), self._small_files, starts, self._for_mlx
        )

    def _from_shards(self, names: list[str]) -> ModelProfile:
        starts = list(self._threads.map(self._fetch_header, names))
        if None in starts:
            missing = names[starts.index(None)]
            raise CheckpointError(f"{self._folder_address}: it has no file {missing!r}")
        profile = self._from_starts(list(filter(None, starts)))
        if profile.storage == "gguf" or self._model.file:
            return profile.replace(name=f"{self._folder_address}/{names[0]}")
        return profile

    def _fetch_whole(self, file: str) -> bytes | None:
        start = self._fetch_start(file, _MAX_HEADER_BYTES)
        return start[2] if start else None

    def _fetch_header(self, file: str) -> _FileStart | None:
        count = _FIRST_BYTES
        while (start := self._fetch_start(file, count)) and _native.header_is_incomplete(
            *start[1:]
        ):
            if count >= _MAX_HEADER_BYTES:
                raise CheckpointError(
                    f"{self._folder_address}: the header of {file!r} does not end"
                )
            stated = 8 + int.from_bytes(start[2][:8], "little") if file.endswith("tensors") else 0
            count = min(stated if stated > count else count * _GROWTH, _MAX_HEADER_BYTES)
        return start

    def _fetch_start(self, file: str, count: int) -> _FileStart | None:
        """Fetches a file's first `count` bytes, or returns None if there is no such file.

        It stops soon after `count` bytes even if a mirror ignores the range.
        """
        import httpx2
        from huggingface_hub import errors, hf_hub_url, utils

        model = self._model
        url = hf_hub_url(model.repository, model.folder + file, revision=model.revision)
        headers = {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with utils.http_stream_backoff(  # type: ignore[attr-defined]
            "GET",
            url,
            headers=headers | utils.build_hf_headers(library_name="moeplace"),  # type: ignore[attr-defined]
            timeout=_TIMEOUT_SECONDS,
            max_retries=_RETRIES,
            base_wait_time=0.25,
            # Not connection errors: retrying those closes the client that other threads are using.
            retry_on_exceptions=(httpx2.ReadTimeout, httpx2.ReadError, httpx2.RemoteProtocolError),
        ) as reply:
            if reply.status_code == 416:  # An empty file has no range.
                return f"{self._folder_address}/{file}", 0, b""
            try:
                utils.hf_raise_for_status(reply)  # type: ignore[attr-defined]
            except errors.HfHubHTTPError as error:
                model_errors = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
                if reply.status_code != 404 or isinstance(error, model_errors):
                    raise
                return None
            data = bytearray()
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) > count:
                    break
        size = reply.headers.get("Content-Range", "").partition("/")[2]
        size = size or reply.headers.get("Content-Length", "")
        return (
            f"{self._folder_address}/{file}",
            int(size) if size.isdecimal() else len(data),
            bytes(data),
        )
