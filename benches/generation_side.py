"""One side of `bench_generation`, in a process of its own so that its memory is its own.

It loads a model as its argument says, then answers each prompt on stdin with a line of figures.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moeplace import hf


def mib(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def empty_page_cache(*folders):
    for folder in folders:
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder, scratch, side):
    if side.pop("resident", False):
        model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    elif cap := side.pop("accelerate", None):
        offload = {"device_map": "auto", "max_memory": {"cpu": cap}, "offload_folder": scratch}
        model = AutoModelForCausalLM.from_pretrained(folder, **offload, **side)
    else:
        return hf.load(folder, device="cpu", **side)
    # Weights that stay mapped would keep their pages in the cache, for the other sides to find.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return model


class Clock:
    """A streamer that times each pass, and empties the page cache between them, off the clock."""

    def __init__(self, model, folders):
        self.model, self.folders = model, folders
        self.seconds, self.bytes_read, self.start = [], [], None

    def put(self, _):
        if self.start:
            self.seconds.append(time.perf_counter() - self.start)
            is_ours = hasattr(self.model, "moeplace_parts")
            self.bytes_read.append(hf.stats(self.model).bytes_read if is_ours else 0)
        empty_page_cache(*self.folders)
        self.start = time.perf_counter()

    def end(self):
        pass


def main(folder, side, scratch):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    before = mib("VmRSS")
    model = load(folder, scratch, side)
    print("loaded", flush=True)
    for line in sys.stdin:
        prompt, tokens = json.loads(line)
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        clock = Clock(model, [folder, scratch])
        with torch.no_grad():
            ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=clock)
        figures = {
            "ids": ids[0].tolist(),
            "first_seconds": clock.seconds[0],
            "seconds": sum(clock.seconds[1:]),
            "tokens": len(clock.seconds) - 1,
            "bytes": clock.bytes_read[-1] - clock.bytes_read[0],
            "mib": mib("VmHWM") - before,
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[3]) as scratch:
        main(sys.argv[1], json.loads(sys.argv[2]), scratch)
