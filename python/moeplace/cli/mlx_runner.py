"""`generate` and `record` with mlx-lm. MLX is imported only once a model runs."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import moeplace
from moeplace.cli.runner import Answer, Settings, refuse_flags


class MlxRunner:
    name = "MLX"

    def __init__(
        self, arguments: argparse.Namespace, settings: Settings, trace: Path | None
    ) -> None:
        refuse_flags(arguments, ("plan", "device", "dtype", "run_records"), "MLX")
        self._model, self._tokenizer = moeplace.mlx.load(
            arguments.model, memory=settings.memory, policy=arguments.policy
        )
        self._settings, self._trace = settings, trace
        self._is_chat = self._tokenizer.has_chat_template and not arguments.raw

    def answer(self, prompt: str, show: Callable[[str], None]) -> Answer:
        from mlx_lm.generate import stream_generate
        from mlx_lm.sample_utils import make_sampler

        from moeplace.mlx.loading import additions

        if self._is_chat:
            chat = [{"role": "user", "content": prompt}]
            ids = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        else:
            ids = self._tokenizer.encode(prompt)
        additions(self._model).labeller.prompt_tokens = len(ids)
        times, text = [time.perf_counter()], ""
        for response in stream_generate(
            self._model,
            self._tokenizer,
            ids,
            max_tokens=self._settings.max_new_tokens,
            sampler=make_sampler(self._settings.temperature),
        ):
            times.append(time.perf_counter())
            text += response.text
            show(response.text)
        return Answer(text, len(times) - 1, times[1] - times[0], times[-1] - times[1])

    def figures(self) -> dict[str, float | None]:
        import mlx.core as mx

        peak = mx.get_peak_memory() if mx.default_device() == mx.gpu else None
        return {**moeplace.mlx.stats(self._model).to_dict(), "peak_device_bytes": peak}

    def plan(self) -> None:
        return None

    @contextmanager
    def recording(self) -> Iterator[None]:
        cache = moeplace.mlx.cache_of(self._model)
        with cache.record_to(self._trace) if self._trace else nullcontext():
            yield
