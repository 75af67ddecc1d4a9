"""Run a model in less memory than it needs, and show what that cost."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from moeplace import RunRecord
from moeplace.cli.inputs import check_writable
from moeplace.cli.run_records import add_run_record, read_run_records
from moeplace.cli.running import add_model_flags, checked_prompt, open_runner
from moeplace.planning import host
from moeplace.sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    add_model_flags(parser)
    parser.add_argument("--run-records", metavar="FILE", help="add this run to it, for `plan`")


def run(arguments: argparse.Namespace) -> None:
    prompt, records = checked_prompt(arguments.prompt), arguments.run_records
    if records is not None:
        check_writable(records)
        # A file of anything else must not be added to.
        if Path(records).exists():
            read_run_records(records)
    runner = open_runner(arguments, [prompt], trace=None)
    answer = runner.answer(prompt, (lambda _: None) if arguments.json else _show)
    decoded = answer.tokens - 1
    figures = {
        "text": answer.text,
        "generated_tokens": answer.tokens,
        "first_token_seconds": answer.first_token_seconds,
        "tokens_per_second": decoded / answer.decode_seconds if decoded else None,
        **runner.figures(),
        "peak_memory_bytes": host.peak_bytes(),
    }
    print(json.dumps(figures) if arguments.json else _summary(figures, runner.name))
    if records is not None and (plan := runner.plan()):
        if not decoded:
            raise ValueError(f"{records}: one token is too few to time, so no record was added")
        add_run_record(records, RunRecord(plan, decoded, answer.decode_seconds))


def _show(text: str) -> None:
    """A model writes characters that some terminals lack."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _summary(figures: dict[str, Any], engine: str) -> str:
    rate, on_device = figures["tokens_per_second"], figures["peak_device_bytes"]
    first = (
        f"the first of {figures['generated_tokens']} took {figures['first_token_seconds']:.1f} s"
    )
    rows = {
        "tokens per second": f"{rate:.2f}; {first}" if rate else first,
        "hit rate": f"{figures['hit_rate']:.1%}, with {figures['slots']:,} slots",
        "bytes read": format_size(figures["bytes_read"]),
        "peak memory": f"{format_size(figures['peak_memory_bytes'])}, with Python and {engine}"
        + (f"; {format_size(on_device)} on the GPU" if on_device else ""),
    }
    return "\n\n" + "\n".join(f"{name:19}{value}" for name, value in rows.items())
