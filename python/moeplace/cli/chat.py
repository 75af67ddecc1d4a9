"""Talk with a model in the terminal."""

import argparse
import re
import secrets
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console

from moeplace.cli.running import checked_temperature
from moeplace.cli.serving import add_engine_flags, ending_on, options
from moeplace.serving import addresses
from moeplace.sizes import as_count

if TYPE_CHECKING:
    from moeplace.serving.conversation import Conversation, Reply
    from moeplace.serving.server import Server

_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D ends it."
# A model's text must not command the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENDINGS = {"interrupted": "stopped", "length": "cut at the limit of tokens"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system prompt")
    add("--max-new-tokens", type=int, default=2048, metavar="N", help="by default %(default)s")
    add("--temperature", type=float, metavar="T", help="0 is greedy; by default the engine's")


def run(arguments: argparse.Namespace) -> None:
    from moeplace.serving.conversation import Conversation
    from moeplace.serving.server import running

    settings: dict[str, float] = {
        "max_tokens": as_count("--max-new-tokens", arguments.max_new_tokens, least=1)
    }
    if arguments.temperature is not None:
        settings["temperature"] = checked_temperature(arguments.temperature)
    # The key keeps the machine's other users out.
    port, key = addresses.claim_port("127.0.0.1", 0, "a port"), secrets.token_hex()
    wanted = options(arguments, None, "127.0.0.1", port, key)
    with ending_on(signal.SIGTERM, signal.SIGHUP), running(wanted) as server:
        conversation = Conversation(server, arguments.system, settings)
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        if is_typed := sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  # It gives `input` editing and a history.
            console.print(_HELP, style="dim")
        while True:
            try:
                line = input("\n> " if is_typed else "").strip()
                if line in ("/exit", "/quit"):
                    break
                if line == "/clear":
                    conversation.clear()
                elif line:
                    _answer(line, conversation, server, console)
            except EOFError:
                print(end="\n" * is_typed)
                break
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                console.print(f"\n{_HELP}", style="dim")


def _answer(line: str, conversation: "Conversation", server: "Server", console: Console) -> None:
    from moeplace.serving.conversation import RequestError
    from moeplace.serving.counters import Counters
    from moeplace.serving.worker import COUNTERS_SECONDS

    was_reasoning = False

    def show(piece: str, is_reasoning: bool) -> None:
        nonlocal was_reasoning
        text = _CONTROL.sub("", piece).encode(console.encoding, "replace").decode(console.encoding)
        gap, was_reasoning = "\n\n" * (was_reasoning and not is_reasoning), is_reasoning
        console.out(gap + text, end="", style="dim" if is_reasoning else None)

    counters = Counters(server.counters)
    before = counters.values()
    try:
        reply = conversation.ask(line.encode(errors="replace").decode(), show)
    except RequestError as error:
        server.check(patience=1)
        print(f"\nmoeplace: {error}", file=sys.stderr, flush=True)
        return
    # The engine's process writes its counters only so often.
    time.sleep(1.5 * COUNTERS_SECONDS)
    console.print(f"\n[{_figures(reply, before, counters.values())}]", style="dim")
    server.check()


def _figures(reply: "Reply", before: dict[str, float], after: dict[str, float]) -> str:
    hits, loads = (after.get(name, 0) - before.get(name, 0) for name in ("hits", "loads"))
    figures = [_ENDINGS.get(reply.ending or ""), f"{reply.tokens} token{'s' * (reply.tokens != 1)}"]
    if rate := reply.tokens_per_second:
        figures.append(f"{rate:.1f} tokens/s")
    if hits + loads:
        figures.append(f"hit rate {hits / (hits + loads):.1%}")
    return ", ".join(filter(None, figures))
