"""Record a model's routing on your prompts, for `simulate`."""

import argparse
import json
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from moeplace.cli.inputs import check_output, naming, read_text
from moeplace.cli.running import add_model_flags, checked_prompt, open_runner


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="it may be given many times")
    add("--prompts", metavar="FILE", help="text with a prompt on each line")
    add("-o", "--output", default="trace.npz", metavar="FILE", help="by default %(default)s")
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    prompts = list(map(checked_prompt, arguments.prompt))
    if arguments.prompts is not None:
        with naming(arguments.prompts):
            prompts += filter(str.strip, read_text(arguments.prompts).split("\n"))
    if not prompts:
        raise ValueError(
            "there is no prompt: give --prompt TEXT, or --prompts FILE with one a line"
        )
    output = Path(arguments.output)
    if arguments.prompts is not None and output.exists() and output.samefile(arguments.prompts):
        raise ValueError(f"{output}: it holds the prompts; give another file for the trace")
    check_output("trace", output, repeated=True)
    runner = open_runner(arguments, prompts, output)
    with runner.recording():
        for prompt in track(prompts, "recording", console=Console(stderr=True)):
            runner.answer(prompt, lambda _: None)

    # The ids may be too many for memory.
    with np.load(output) as arrays:
        prefill = arrays["prefill"]
    tokens, decoded = len(prefill), int((~prefill).sum())
    if arguments.json:
        counts = {"prompts": len(prompts), "tokens": tokens, "decode_tokens": decoded}
        print(json.dumps({"trace": arguments.output} | counts))
    else:
        print(f"{output}: {tokens - decoded:,} prompt and {decoded:,} decode tokens")
