"""`generate` and `record` with transformers. torch is imported only once a model runs."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import moeplace
from moeplace import Plan
from moeplace.cli.inputs import naming, read_text
from moeplace.cli.runner import Answer, Settings


class HfRunner:
    name = "torch"

    def __init__(
        self, arguments: argparse.Namespace, settings: Settings, trace: Path | None
    ) -> None:
        self._settings = {
            "max_new_tokens": settings.max_new_tokens,
            "num_beams": 1,
            "do_sample": settings.temperature > 0,
        } | ({"temperature": settings.temperature} if settings.temperature else {})
        plan = None
        if arguments.plan is not None:
            with naming(arguments.plan):
                plan = Plan.from_json(read_text(arguments.plan))
        given = {name: getattr(arguments, name) for name in ("device", "dtype", "policy")}
        self._model = moeplace.hf.load(arguments.model, memory=settings.memory, plan=plan, **given)
        from moeplace.hf.tokenizing import load_tokenizer

        self._tokenizer, self._trace = load_tokenizer(arguments.model), trace
        self._is_chat = bool(self._tokenizer.chat_template) and not arguments.raw

    def answer(self, prompt: str, show: Callable[[str], None]) -> Answer:
        if self._is_chat:
            chat = [{"role": "user", "content": prompt}]
            encoded = self._tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            encoded = self._tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        stream = _Stream(self._tokenizer, show)
        self._model.generate(**encoded.to(self._model.device), **self._settings, streamer=stream)
        start, first, last = stream.times[0], stream.times[1], stream.times[-1]
        return Answer(stream.text, len(stream.times) - 1, first - start, last - first)

    def figures(self) -> dict[str, float | None]:
        import torch

        device = self._model.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        return {**moeplace.hf.stats(self._model).to_dict(), "peak_device_bytes": peak}

    def plan(self) -> Plan:
        return moeplace.hf.stats(self._model).plan

    @contextmanager
    def recording(self) -> Iterator[None]:
        with moeplace.hf.Recorder(self._model, self._trace):
            yield


class _Stream:
    """Notes when the prompt and each token come, and passes on their text."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        from transformers import TextIteratorStreamer

        self._words = TextIteratorStreamer(
            tokenizer,
            skip_prompt=True,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        self._show = show
        self.times: list[float] = []
        self.text = ""

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())
        self._words.put(ids)
        self._pass_on()

    def end(self) -> None:
        self._words.end()
        self._pass_on()

    def _pass_on(self) -> None:
        while not self._words.text_queue.empty():
            text = next(self._words, "")
            self.text += text
            self._show(text)
