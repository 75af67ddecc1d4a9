"""The command that starts each engine's server."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from moeplace import extras
from moeplace.engines import Engine
from moeplace.llama import flags, plugin
from moeplace.serving import api_key
from moeplace.serving.worker import Job

TITLES = {"llama": "llama-server", "mlx": "mlx-lm's server", "transformers": "transformers serve"}
# Without -P, a file in the user's folder could take the place of a module.
_PYTHON = (sys.executable, "-P")
_MODEL_FLAGS = ("-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo", "--models-dir")
_RESERVED_FLAGS = {
    "--host": "give it before the --",
    "--port": "give it before the --",
    **dict.fromkeys(("--api-key", "--api-key-file"), f"set {api_key.VARIABLE} instead"),
    "--compile": "a model with cached experts cannot be compiled",
    **dict.fromkeys(_MODEL_FLAGS, "the model is the one before the --"),
    **dict.fromkeys(
        ("--api-prefix", "--ssl-key-file", "--ssl-cert-file"),
        "moeplace could not reach the server; use a reverse proxy",
    ),
}


def check(engine: Engine, own_flags: Sequence[str], llama_server: str | None) -> None:
    """Refuses what cannot start, before a model is downloaded for it."""
    for flag in _names(own_flags):
        if flag in _RESERVED_FLAGS:
            raise ValueError(f"{flag} cannot be passed to the engine: {_RESERVED_FLAGS[flag]}")
    if engine != "llama":
        if llama_server is not None:
            raise ValueError(f"--llama-server does not apply: this model runs in {TITLES[engine]}")
        extras.require("mlx" if engine == "mlx" else "serve", f"serving with {engine}")
        return
    plugin.library()
    flags.refuse_conflicts([_llama_server(llama_server), *own_flags], os.environ)


def command(
    engine: Engine,
    job: Job,
    address: tuple[str, int],
    own_flags: Sequence[str],
    llama_server: str | None,
) -> list[str]:
    """`own_flags` are for the engine."""
    listen = ["--host", address[0], "--port", str(address[1])]
    if engine == "mlx":
        module = "moeplace.serving.mlx_server"
        return [*_PYTHON, "-m", module, *own_flags, "--model", job.path, *listen]
    if engine == "transformers":
        # Run with -m, its classes would not be found by name in the processes that it spawns.
        program = "from moeplace.serving.transformers_server import main; main()"
        return [*_PYTHON, "-c", program, *own_flags, *listen, "--", job.name]
    ours = ["--policy", job.policy, "--stats", job.counters, "--memory", str(job.memory)]
    ours += ["--disposable-state", "--state", job.state] if job.state else []
    theirs = [_llama_server(llama_server), "--model", job.path, *listen]
    theirs += [] if {"-a", "--alias"} & _names(own_flags) else ["--alias", job.name]
    theirs += own_flags
    return [*_PYTHON, "-m", "moeplace", "run", *ours, "--", *theirs]


def environment(engine: Engine, job: Job, key: str | None) -> dict[str, str]:
    """The key goes here, as other users can read a command line."""
    variables = {name: value for name, value in os.environ.items() if name != api_key.VARIABLE}
    if key is not None:
        variables["LLAMA_API_KEY" if engine == "llama" else api_key.VARIABLE] = key
    if engine == "llama":
        # `moeplace run` leaves a temporary file if it is stopped early. This folder is removed.
        return variables | {"TMPDIR": str(Path(job.counters).parent)}
    return variables | job.variables() | {"PYTHONUNBUFFERED": "1"}


def _names(own_flags: Sequence[str]) -> set[str]:
    return {word.partition("=")[0].replace("_", "-") for word in own_flags if word.startswith("-")}


def _llama_server(named: str | None) -> str:
    if found := shutil.which("llama-server" if named is None else named):
        return found
    if named is not None:
        raise ValueError(f"--llama-server {named}: there is no such program")
    raise ValueError(
        "a GGUF model needs llama-server, which is not on the PATH: name it with --llama-server, "
        "or install it with conda install -c conda-forge llama.cpp"
    )
