"""A chat with a running server, one streamed answer at a time."""

import http.client
import json
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from moeplace.serving.server import Server


class RequestError(ValueError):
    """The engine refused or dropped one request, as it does when the context is full."""


@dataclass
class Reply:
    """An answer, as far as it has come."""

    text: str = ""
    times: list[float] = field(default_factory=list)
    """When each piece came."""
    counted_tokens: int | None = None
    """As the engine reports them at the end."""
    ending: str | None = None
    """The API's `finish_reason`, or "interrupted"."""

    @property
    def tokens(self) -> int:
        return self.counted_tokens or len(self.times)

    @property
    def tokens_per_second(self) -> float | None:
        """After the first."""
        seconds = self.times[-1] - self.times[0] if self.times else 0
        return (self.tokens - 1) / seconds if seconds and self.tokens > 1 else None


class Conversation:
    def __init__(self, server: Server, system: str | None, settings: dict[str, Any]) -> None:
        """`settings` are further fields of each request."""
        self._server, self._settings = server, settings
        self._start = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns = []

    def ask(self, question: str, show: Callable[[str, bool], None]) -> Reply:
        """`show` gets each piece, and whether it is reasoning. Ctrl-C ends the answer early."""
        reply, turn = Reply(), {"role": "user", "content": question}
        chunks = self._stream([*self._start, *self._turns, turn])
        try:
            for chunk in chunks:
                _take(chunk, reply, show)
        except KeyboardInterrupt:
            reply.ending = "interrupted"
        finally:
            # Hanging up is what stops the engine.
            chunks.close()
        if reply.ending is None:
            raise RequestError("the answer was cut off")
        if reply.text:
            self._turns += [turn, {"role": "assistant", "content": reply.text}]
        return reply

    def _stream(self, messages: list[dict[str, str]]) -> Generator[Any, None, None]:
        body = {"model": self._server.name, "messages": messages, **self._settings}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        try:
            with self._server.request("/v1/chat/completions", body) as response:
                if response.status != 200:
                    raise RequestError(_cause(response.read()))
                for line in response:
                    kind, _, data = line.strip().partition(b":")
                    if kind not in (b"data", b"error") or data.strip() == b"[DONE]":
                        continue
                    if "error" in (chunk := json.loads(data)) or kind == b"error":
                        raise RequestError(_cause(data))
                    yield chunk
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise RequestError(f"the answer was cut off: {error}") from error


def _take(chunk: Any, reply: Reply, show: Callable[[str, bool], None]) -> None:
    reply.counted_tokens = (chunk.get("usage") or {}).get("completion_tokens", reply.counted_tokens)
    for choice in chunk.get("choices") or []:
        delta, reply.ending = choice.get("delta") or {}, choice.get("finish_reason") or reply.ending
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        text = delta.get("content") or ""
        if reasoning or text:
            reply.times.append(time.perf_counter())
        reply.text += text
        for piece, is_reasoning in ((reasoning, True), (text, False)):
            if piece:
                show(piece, is_reasoning)


def _cause(body: bytes) -> str:
    """Each engine nests its message differently."""
    try:
        cause = json.loads(body)
    except ValueError:
        cause = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        cause = cause.get(key, cause) if isinstance(cause, dict) else cause
    return " ".join(str(cause).split())
