"""mlx-lm's own server, with its model from `moeplace.mlx`. `serve` runs this as a program."""

import json
import os
import time
from typing import Any

import mlx_lm
from mlx_lm import server

import moeplace
from moeplace.serving import api_key
from moeplace.serving.worker import Job, Reporter, ending_if_unreadable, fail

JOB = Job.from_environment()
KEY = os.environ.get(api_key.VARIABLE)
REPORTER = Reporter(JOB)


def _load(path: str, **keywords: Any) -> Any:
    """In place of `mlx_lm.load`, which a draft model still goes through."""
    if not keywords.get("return_config"):
        return mlx_lm.load(path, **keywords)
    if keywords["adapter_path"] is not None:
        raise ValueError("--adapter-path is not supported: fuse the adapter with `mlx_lm.fuse`")
    loaded = moeplace.mlx.load(
        JOB.path,
        memory=JOB.memory,
        policy=JOB.policy,
        tokenizer_config=keywords["tokenizer_config"],
        return_config=True,
    )
    # The model has a class of its own.
    kind: Any = type(loaded[0])
    kind.__call__ = ending_if_unreadable(kind.__call__, fail)
    REPORTER.start(moeplace.mlx.cache_of(loaded[0]))
    return loaded


class _OneModel(server.ModelProvider):
    """mlx-lm would load whatever a request names, all of it resident."""

    def load(self, model_path: str, adapter_path: Any = None, draft_model_path: Any = None) -> Any:
        if adapter_path is not None or draft_model_path not in (None, "default_model"):
            raise ValueError("a request cannot choose an adapter or a draft model")
        return super().load("default_model", None, "default_model")  # type: ignore[no-untyped-call]


class _Generator(server.ResponseGenerator):
    def _generate(self) -> None:
        # mlx-lm would go on listening without its only thread that can answer.
        try:
            super()._generate()  # type: ignore[no-untyped-call]
        except Exception as error:
            fail(error)


class _Handler(server.APIHandler):
    def parse_request(self) -> bool:
        """Every request passes through here first."""
        if not super().parse_request():
            return False
        if api_key.admits(KEY, self.command, self.path, self.headers.get("Authorization", "")):
            return True
        if self.command == "OPTIONS" and "Access-Control-Request-Method" in self.headers:
            # A browser asks this before it sends a key. The answer is only the CORS headers.
            self._reply(204, b"")
        else:
            self._reply(401, api_key.REFUSAL)
        return False

    def handle_models_request(self) -> None:
        model = {"id": JOB.name, "object": "model", "created": int(time.time()), "owned_by": "mlx"}
        self._reply(200, json.dumps({"object": "list", "data": [model]}).encode())

    def _reply(self, status: int, body: bytes) -> None:
        self._set_completion_headers(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _Server(server.ThreadingHTTPServer):  # type: ignore[name-defined,misc]
    # With Python's default of 5, some of a burst of connections are reset.
    request_queue_size = 128


def _run(host: str, port: int, provider: Any) -> None:
    """mlx-lm's `run` takes these classes too, but does not use them."""
    generator = _Generator(provider, server.LRUPromptCache(provider.cli_args.prompt_cache_size))  # type: ignore[attr-defined]
    server._run_http_server(host, port, generator, _Server, _Handler)


if __name__ == "__main__":
    vars(server).update(load=_load, ModelProvider=_OneModel, run=_run)
    try:
        server.main()
    except Exception as error:
        fail(error)
