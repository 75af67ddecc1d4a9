"""`generate` and `record` with llama-cpp-python."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moeplace import ModelProfile, hub, llama
from moeplace.cli.runner import Answer, Settings, refuse_flags

# A chat template may add a system prompt.
_TEMPLATE_TOKENS = 1024


class LlamaRunner:
    name = "llama.cpp"

    def __init__(
        self,
        arguments: argparse.Namespace,
        settings: Settings,
        prompts: list[str],
        trace: Path | None,
    ) -> None:
        refuse_flags(arguments, ("plan", "dtype", "run_records"), "a GGUF model")
        if arguments.device not in (None, "cpu"):
            raise ValueError("a GGUF model runs here on the CPU; for a GPU, use `moeplace run`")
        path = hub.local_copy(arguments.model)
        # No token is shorter than a byte.
        context = max(len(prompt.encode()) for prompt in prompts) + _TEMPLATE_TOKENS
        context += settings.max_new_tokens
        self._llm = llama.load(
            path,
            memory=settings.memory,
            policy=arguments.policy,
            record=trace,
            n_ctx=min(context, ModelProfile.load(path).max_context_tokens or context),
            verbose=False,
        )
        self._settings = settings
        self._is_chat = "tokenizer.chat_template" in self._llm.metadata and not arguments.raw

    def answer(self, prompt: str, show: Callable[[str], None]) -> Answer:
        times, text = [time.perf_counter()], ""

        def note_token(_: Any, logits: Any) -> Any:
            times.append(time.perf_counter())
            return logits

        keywords = {
            "max_tokens": self._settings.max_new_tokens,
            "temperature": self._settings.temperature,
            "logits_processor": [note_token],
            "stream": True,
        }
        # Otherwise it would skip what this prompt shares with the last one.
        self._llm.reset()
        if self._is_chat:
            chunks = self._llm.create_chat_completion(
                [{"role": "user", "content": prompt}], **keywords
            )
            pieces = (chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        else:
            pieces = (chunk["choices"][0]["text"] for chunk in self._llm(prompt, **keywords))
        try:
            for piece in pieces:
                text += piece
                show(piece)
        except RuntimeError as error:
            raise ValueError(f"{self._llm.model_path}: {error}") from error
        return Answer(text, len(times) - 1, times[1] - times[0], times[-1] - times[1])

    def figures(self) -> dict[str, float | None]:
        return {**llama.stats(self._llm).to_dict(), "peak_device_bytes": None}

    def plan(self) -> None:
        return None

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._llm.close()
