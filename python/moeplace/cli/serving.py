"""What `serve` and `chat` share: the flags that start an engine, and the signals that end it."""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from moeplace.engines import ENGINES
from moeplace.llama.plugin import POLICIES
from moeplace.sizes import as_bytes

if TYPE_CHECKING:
    from moeplace.serving.server import Options


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an id on the Hub, a model's folder, or a GGUF file")
    add("--memory", metavar="SIZE", help="for all of the model's weights; by default as planned")
    add("--engine", choices=ENGINES, help="by default the model's files choose")
    add("--policy", choices=POLICIES, default="predictive", help="by default %(default)s")
    add("--llama-server", metavar="FILE", help="that program, if it is not on the PATH")
    add("--no-state", action="store_true", help="start cold, and save nothing for the next start")
    add("--verbose", action="store_true", help="show the engine's own log")
    # With nargs="*", argparse would match it to nothing as soon as it has seen MODEL.
    own = add(
        "flags", nargs="+", default=[], metavar="FLAG", help="after --, for the engine itself"
    )
    own.required = False

    def parse(words: Any = None, into: Any = None, usual: Any = parser.parse_known_args) -> Any:
        """A script's `-- "$@"` may leave nothing after the dashes."""
        return usual(words[:-1] if words and words[-1] == "--" else words, into)

    vars(parser)["parse_known_args"] = parse


def options(
    arguments: argparse.Namespace, name: str | None, address: str, port: int, key: str | None
) -> "Options":
    from moeplace.serving.server import Options

    if name is not None and not name.strip():
        raise ValueError("--name is empty")
    name = arguments.model if name is None else name
    return Options(
        model=arguments.model,
        # It goes into JSON, which a path that is not UTF-8 cannot.
        name=name.encode(errors="replace").decode(),
        engine=arguments.engine,
        memory=None if arguments.memory is None else as_bytes("--memory", arguments.memory),
        policy=arguments.policy,
        address=address,
        port=port,
        key=key,
        engine_flags=arguments.flags,
        llama_server=arguments.llama_server,
        verbose=arguments.verbose,
        keeps_state=not arguments.no_state,
    )


@contextmanager
def ending_on(*numbers: signal.Signals) -> Iterator[None]:
    """Within `with`, these signals end the command in order, with status 0. More of them do not
    interrupt that.
    """

    def end(*_: object) -> NoReturn:
        for number in previous:
            signal.signal(number, lambda *_: None)
        raise SystemExit(0)

    previous = {number: signal.getsignal(number) for number in numbers}
    # That is how nohup works.
    if previous.get(signal.SIGHUP) == signal.SIG_IGN:
        del previous[signal.SIGHUP]
    try:
        for number in previous:
            signal.signal(number, end)
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
