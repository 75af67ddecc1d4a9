"""What the commands that run a model share. torch is imported only once one runs."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeplace import Plan
from moeplace.cli.inputs import naming
from moeplace.sizes import as_bytes, as_count


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an id on the Hub, or a folder with safetensors files")
    limit = parser.add_mutually_exclusive_group().add_argument
    limit("--memory", metavar="SIZE", help="for all weights on the device; by default as planned")
    limit("--plan", metavar="FILE", help="JSON, from `plan --json`")
    add("--device", metavar="NAME", help="cpu, cuda or cuda:N; by default the GPU if there is one")
    add("--dtype", metavar="NAME", help="such as bfloat16; by default the model's own")
    add("--policy", metavar="NAME", default="predictive", help="predictive, lru or lfu")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="by default %(default)s")
    add("--temperature", type=float, default=0, metavar="T", help="by default 0, which is greedy")
    add("--raw", action="store_true", help="do not wrap a prompt in the model's chat template")


@dataclass
class Answer:
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float
    """For the tokens after the first."""


class Runner:
    """A model and its tokenizer, as the flags describe them."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        if arguments.temperature and not 0.001 <= arguments.temperature <= 1000:
            raise ValueError(
                f"--temperature must be 0, or 0.001 to 1000, got {arguments.temperature}"
            )
        self._settings = {
            "max_new_tokens": as_count("--max-new-tokens", arguments.max_new_tokens, least=1),
            "num_beams": 1,
            "do_sample": arguments.temperature > 0,
        } | ({"temperature": arguments.temperature} if arguments.temperature else {})
        memory = None if arguments.memory is None else as_bytes("--memory", arguments.memory)
        plan = None
        if arguments.plan is not None:
            with naming(arguments.plan):
                plan = Plan.from_json(Path(arguments.plan).read_bytes())

        from moeplace import hf

        given = {name: getattr(arguments, name) for name in ("device", "dtype", "policy")}
        self.model = hf.load(arguments.model, memory=memory, plan=plan, **given)
        self._tokenizer = _load_tokenizer(arguments.model)
        self._is_chat = bool(self._tokenizer.chat_template) and not arguments.raw

    def answer(self, prompt: str, show: Callable[[str], None] = lambda _: None) -> Answer:
        """`show` gets the text as it comes."""
        if self._is_chat:
            chat = [{"role": "user", "content": prompt}]
            encoded = self._tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            encoded = self._tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        stream = _Stream(self._tokenizer, show)
        self.model.generate(**encoded.to(self.model.device), **self._settings, streamer=stream)
        start, first, last = stream.times[0], stream.times[1], stream.times[-1]
        return Answer(stream.text, len(stream.times) - 1, first - start, last - first)


def checked_prompt(text: str) -> str:
    if not text.strip():
        raise ValueError("--prompt is empty")
    if text != text.encode(errors="replace").decode():
        raise ValueError("--prompt is not valid text in this terminal's encoding")
    return text


def _load_tokenizer(source: str) -> Any:
    from transformers import AutoTokenizer

    missing = ValueError(f"{source}: it has no tokenizer that transformers can read")
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, TypeError, ValueError) as error:
        raise missing from error
    # Without its files, a tokenizer may be made all the same, with no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise missing
    return tokenizer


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
