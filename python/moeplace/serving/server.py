"""From a model's name to an engine that answers."""

import http.client
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import moeplace
from moeplace import Checkpoint, Hardware, ModelProfile, hub
from moeplace.engines import UNLIMITED, Engine, engine_for
from moeplace.llama import devices
from moeplace.llama import serving as llama
from moeplace.serving import addresses, commands
from moeplace.serving.process import EngineProcess
from moeplace.serving.state import make_states_private, state_file
from moeplace.serving.worker import Job

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 10
# How long after llama-server is ready the plug-in's first counters may come.
_COUNTERS_SECONDS = 2


@dataclass(frozen=True)
class Options:
    model: str
    name: str
    """Of the model, for clients."""
    engine: Engine | None
    memory: int | None
    policy: Literal["predictive", "lru", "lfu"]
    address: str
    port: int
    key: str | None
    engine_flags: Sequence[str]
    llama_server: str | None
    verbose: bool
    keeps_state: bool


class Server:
    """A running engine."""

    def __init__(self, options: Options, engine: Engine, job: Job, process: EngineProcess) -> None:
        self.name, self.title, self.counters = job.name, commands.TITLES[engine], Path(job.counters)
        self.address, self.port = addresses.reachable(options.address), options.port
        self._engine, self._key, self._process = engine, options.key, process

    @contextmanager
    def request(
        self, path: str, body: Any = None, *, with_key: bool = True, timeout: float | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """A GET, or a POST of `body` as JSON. The end of `with` hangs up."""
        headers = {"Content-Type": "application/json"}
        if with_key and self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        # Not urllib, which would go through the user's proxy.
        with closing(http.client.HTTPConnection(self.address, self.port, timeout)) as connection:
            connection.request(method, path, data, headers)
            with connection.getresponse() as response:
                yield response

    def check(self, patience: float = 0) -> None:
        """Raises with the cause if the engine has ended, or does so within `patience` seconds."""
        if self._process.has_ended(patience):
            raise OSError(f"{self.title} stopped: {self._process.cause_of_end()}")
        self._process.show_notices()

    def wait_until_ready(self) -> None:
        # mlx-lm's server calls itself healthy while it still loads.
        while not (self._is_healthy() and (self._engine == "llama" or self.counters.exists())):
            if self._process.has_ended(_POLL_SECONDS):
                raise OSError(f"{self.title} did not start: {self._process.cause_of_end()}")
        try:
            self._check_key()
            with self.request("/v1/models", timeout=_PROBE_SECONDS) as response:
                listed = response.read()
        except (OSError, http.client.HTTPException) as error:
            self.check(patience=1)
            raise OSError(f"{self.title} does not answer: {error}") from error
        # The engine's own flags may have given the model another name.
        with suppress(ValueError, LookupError, TypeError):
            self.name = json.loads(listed)["data"][0]["id"]
        self._wait_for_counters()

    def _wait_for_counters(self) -> None:
        deadline = time.monotonic() + _COUNTERS_SECONDS
        while not self.counters.exists() and time.monotonic() < deadline:
            self.check(_POLL_SECONDS)
        self.check()
        if not self.counters.exists():
            cause = "they are all on a GPU, or this llama-server did not load the plug-in"
            warnings.warn(f"no expert is cached: {cause}", stacklevel=1)

    def _is_healthy(self) -> bool:
        try:
            with self.request("/health", timeout=_PROBE_SECONDS) as response:
                return response.status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _check_key(self) -> None:
        if self._key is None:
            return
        path = "/v1/chat/completions"
        with self.request(path, {}, with_key=False, timeout=_PROBE_SECONDS) as response:
            if response.status != 401:
                raise ValueError(
                    f"this {self.title} does not enforce the API key, so it was stopped"
                )


@contextmanager
def running(options: Options) -> Iterator[Server]:
    """Plans, downloads if it must, and starts the engine. Within `with`, that is ready."""
    make_states_private()
    checkpoint = llama.checkpoint_with_shards(options.model, ["", *options.engine_flags])
    load = ModelProfile._load_for_mlx if options.engine == "mlx" else ModelProfile.load
    profile = checkpoint.profile if checkpoint else load(options.model)
    engine = options.engine or engine_for(profile)
    memory, planned_flags = _plan(profile, engine, options)
    path = hub.local_copy(options.model, for_mlx=engine == "mlx")
    if engine == "mlx":
        checkpoint = Checkpoint._for_mlx(path, max_cached_shards=1)
    checkpoint = checkpoint or Checkpoint(path)
    if engine == "llama":
        path = checkpoint.shards[0]
    state = state_file(checkpoint) if options.keeps_state else None
    del checkpoint

    with tempfile.TemporaryDirectory(prefix="moeplace-") as scratch:
        job = Job(
            options.name,
            str(path.absolute()),
            memory,
            options.policy,
            None if state is None else str(state),
            str(Path(scratch, "counters.prom")),
        )
        address, flags = (options.address, options.port), [*planned_flags, *options.engine_flags]
        process = EngineProcess(
            commands.command(engine, job, address, flags, options.llama_server),
            commands.environment(engine, job, options.key),
            Path(scratch),
            options.key,
            options.verbose,
        )
        try:
            server = Server(options, engine, job, process)
            if sys.stderr.isatty():
                print(
                    f"moeplace: loading {job.name} in {server.title}", file=sys.stderr, flush=True
                )
            server.wait_until_ready()
            yield server
        finally:
            process.stop()


def _plan(profile: ModelProfile, engine: Engine, options: Options) -> tuple[int | None, list[str]]:
    """Returns the cap and the flags for the engine. It refuses a model that the engine cannot run,
    or that cannot fit, before any download.
    """
    command = [options.llama_server or "llama-server", *options.engine_flags]
    hardware = devices.detect(command) if engine == "llama" else Hardware.detect()
    memory = options.memory
    if memory is not None and (
        not hub.is_remote(options.model) or (engine == "llama" and hardware.device_free_bytes)
    ):
        # The engine checks the cap itself, against its exact needs and without the GPU's share.
        memory = UNLIMITED
    moeplace.plan(profile, runtime=engine, hardware=hardware, memory=memory)
    commands.check(engine, options.engine_flags, options.llama_server)
    if engine != "llama":
        return options.memory, []
    return llama.planned(profile, hardware, options.memory, command)
