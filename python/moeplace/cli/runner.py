"""What `generate` and `record` need of an engine."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from moeplace import Plan


@dataclass(frozen=True)
class Settings:
    """The flags that every engine takes, checked."""

    memory: int | None
    max_new_tokens: int
    temperature: float


@dataclass
class Answer:
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float
    """For the tokens after the first."""


class Runner(Protocol):
    """A model and its tokenizer."""

    name: str
    """Of the engine, for people."""

    def answer(self, prompt: str, show: Callable[[str], None]) -> Answer:
        """`show` gets the text as it comes."""

    def figures(self) -> dict[str, float | None]:
        """The cache's counters, and `peak_device_bytes`."""

    def plan(self) -> Plan | None:
        """The plan that it follows."""

    def recording(self) -> AbstractContextManager[None]:
        """Within it, routing is recorded to the file that the runner was made with. A recording
        takes long, so one that is cut short is kept too.
        """


def refuse_flags(arguments: argparse.Namespace, names: Iterable[str], target: str) -> None:
    """For the flags that an engine would otherwise ignore."""
    for name in names:
        if getattr(arguments, name, None) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {target}")
