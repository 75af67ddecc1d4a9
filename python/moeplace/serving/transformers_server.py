"""`transformers serve`, with its model from `moeplace.hf`.

It loads the model in a process that it spawns, to which it sends the classes below by name.
"""

import os
import re
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn, cast

import typer
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from transformers.cli import serve
from transformers.cli.serving import model_manager, server

import moeplace
from moeplace.hf.observing import cache_of
from moeplace.hf.tokenizing import load_tokenizer
from moeplace.serving import api_key
from moeplace.serving.worker import Job, Reporter, ending_if_unreadable, fail

_build_server = server.build_server


class Loader(model_manager.ModelLoader):
    """Whatever the model is called, its files are those that `serve` found or downloaded."""

    def _validate_args(self) -> None:
        super()._validate_args()  # type: ignore[no-untyped-call]
        if self.quantization is not None:
            raise ValueError(
                "--quantization is not supported: serve a GGUF or an MLX model instead"
            )

    def load_config(self, model_id: str) -> Any:
        return super().load_config(Job.from_environment().path)

    def load_processor(self, model_id: str) -> Any:
        path = Job.from_environment().path
        # transformers would make up a tokenizer with no words, for a model that has none.
        load_tokenizer(path)
        return super().load_processor(path)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        job = Job.from_environment()
        reporter = Reporter(job)
        device = f"cuda:{self.device}" if isinstance(self.device, int) else self.device
        model = moeplace.hf.load(
            job.path,
            memory=job.memory,
            device=None if device == "auto" else device,
            dtype=self.dtype,
            policy=job.policy,
        )
        if self.attn_implementation is not None:
            model.set_attn_implementation(self.attn_implementation)
        model.forward = ending_if_unreadable(model.forward, _leave_cause)
        reporter.start(cache_of(model))
        return model


def _cause_file() -> Path:
    return Path(Job.from_environment().counters).with_name("cause")


def _leave_cause(error: Exception) -> NoReturn:
    """Ends the model's process. The server learns only its status, so the cause goes in a file."""
    try:
        _cause_file().write_bytes(os.fsencode(str(error)))
    finally:
        os._exit(1)


def _fail(cause: str) -> NoReturn:
    if _cause_file().exists():
        cause = os.fsdecode(_cause_file().read_bytes())
    fail(re.sub(r"^(Value|Plan|Checkpoint|ChangedFile)Error: ", "", cause))


class _Engine(model_manager.EngineClient):
    def start(self, *args: Any, **keywords: Any) -> None:
        """After `/reset`, a model that no longer loads would fail every request."""
        try:
            super().start(*args, **keywords)
        except Exception as error:
            self._mark_dead(str(error))
            raise


class _OneModel(model_manager.ModelManager):
    """As llama-server does, it answers to any name."""

    def get_engine(self, model: str | None) -> Any:
        return super().get_engine(None)

    def shutdown(self) -> None:
        for engine in self.engines.values():
            if engine.is_dead:
                _fail(engine.fatal_error or "the model's process ended")
        super().shutdown()


class _RequireKey:
    """ASGI middleware."""

    def __init__(self, app: Any) -> None:
        self._app, self._key = app, os.environ.get(api_key.VARIABLE)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            sent = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
            if not api_key.admits(self._key, scope.get("method", ""), scope["path"], sent):
                app = Response(api_key.REFUSAL, 401, media_type="application/json")
        await app(scope, receive, send)


def _build_guarded_server(*args: Any, **keywords: Any) -> Any:
    app = _build_server(*args, **keywords)
    app.add_middleware(_RequireKey)
    # With --enable-cors, this answers a browser's preflight, which has no key, and passes on none.
    app.user_middleware.sort(key=lambda layer: layer.cls is not cast(Any, CORSMiddleware))
    return app


class Serve(serve.Serve):
    def run(self, *args: Any, **keywords: Any) -> None:
        """With `--api-server-count`, this runs in several processes."""
        vars(server)["build_server"] = _build_guarded_server
        vars(model_manager).update(ModelManager=_OneModel, EngineClient=_Engine)
        super().run(*args, **keywords)


def main() -> None:
    vars(model_manager)["ModelLoader"] = Loader
    # An orderly exit waits for the model's process, which has its state to save.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command()(Serve)
    try:
        app(prog_name="transformers serve", standalone_mode=False)
    except Exception as error:
        cause = error.format_message() if hasattr(error, "format_message") else str(error)
        _fail(cause or type(error).__name__)
