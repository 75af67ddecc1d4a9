"""One side of `bench_generation`, in a process of its own so that its memory is its own.

It loads a model as its argument says, then answers prompts on stdin, a token for each line.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer, GraniteMoeForCausalLM

from machine import forget, proc_number
from moeplace import hf


def mib(field):
    return proc_number("self/status", field) / 1024


def empty_page_cache(*folders):
    for folder in folders:
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            forget(path)


def load(folder, scratch, side):
    if "resident" in side:
        model = GraniteMoeForCausalLM.from_pretrained(
            folder, experts_implementation=side["resident"]
        )
    elif cap := side.pop("accelerate", None):
        offload = {"device_map": "auto", "max_memory": {"cpu": cap}, "offload_folder": scratch}
        model = GraniteMoeForCausalLM.from_pretrained(folder, **offload, **side)
    else:
        return hf.load(folder, device="cpu", **side)
    # Weights that stay mapped would keep their pages in the cache, for the other sides to find.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return model


class Turns:
    """A streamer that times each pass, and lets it begin only when a line comes on stdin."""

    def __init__(self, model, folders):
        self.model, self.folders, self.start = model, folders, None

    def put(self, ids):
        if self.start:
            seconds = time.perf_counter() - self.start
            figures = {"id": ids.item(), "seconds": seconds, "mib": mib("VmHWM")}
            print(json.dumps(figures | {"bytes": self.bytes_read() - self.before}), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        empty_page_cache(*self.folders)
        self.before, self.start = self.bytes_read(), time.perf_counter()

    def bytes_read(self):
        return hf.stats(self.model).bytes_read if hasattr(self.model, "moeplace_parts") else 0

    def end(self):
        pass


def main(folder, side, scratch):
    tokenizer, imported = AutoTokenizer.from_pretrained(folder), mib("VmRSS")
    model = load(folder, scratch, side)
    print(imported, flush=True)
    while line := sys.stdin.readline():
        prompt, tokens = json.loads(line)
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        model.generate(**inputs, **settings, streamer=Turns(model, [folder, scratch]))
        print("ended", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[3]) as scratch:
        main(sys.argv[1], json.loads(sys.argv[2]), scratch)
