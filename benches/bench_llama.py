"""llama-server with and without the plug-in.

The first of `MOEPLACE_LLAMA_BUILDS` is used. It must be built for this processor.
"""

import re
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import fmean

import pytest

import machine
from ggufs import granite
from gpus import remote_gpu
from llama_workloads import LONG_PROMPT, QUESTIONS, after, replay_model_and_trace, sizes
from moeplace import Checkpoint, ModelProfile
from moeplace.llama import devices
from moeplace.llama.serving import planned
from programs import BUILDS, Server, counts
from replay_model import FIRST_TOKEN

pytestmark = pytest.mark.skipif(not BUILDS, reason="set MOEPLACE_LLAMA_BUILDS")

MIB = 2**20
PROMPT_TOKENS, DECODE_TOKENS = 128, 96


def own_bytes(server):
    return machine.proc_number(f"{server.process.pid}/status", "RssAnon") * 1024


def mapped_bytes(server, model):
    mappings = Path(f"/proc/{server.process.pid}/smaps").read_text()
    return 1024 * sum(
        map(int, re.findall(rf"(?s){re.escape(model.name)}\n.*?Rss: +(\d+)", mappings))
    )


def walk(model, ours):
    """From a cold page cache: a short request, then the prompt and decoding that are timed."""
    machine.forget(model)
    start = time.perf_counter()
    with Server(BUILDS[0], model, ours=ours, patience=600) as server:
        figures = {
            "start": time.perf_counter() - start,
            "before": machine.bytes_read_by(server.process.pid),
        }
        server.complete([FIRST_TOKEN], 32)
        prompt = list(range(FIRST_TOKEN + 32, FIRST_TOKEN + 32 + PROMPT_TOKENS))
        figures["prompt"] = server.complete(prompt, 1)["timings"]["prompt_per_second"]
        read = machine.bytes_read_by(server.process.pid)
        answer = server.complete([*prompt, prompt[-1] + 1], DECODE_TOKENS, cache_prompt=True)
        assert answer["tokens"] == list(range(prompt[-1] + 2, prompt[-1] + 2 + DECODE_TOKENS))
        figures["decode"] = answer["timings"]["predicted_per_second"]
        figures["read"] = (machine.bytes_read_by(server.process.pid) - read) / DECODE_TOKENS
        return figures | {"own": own_bytes(server), "mapped": mapped_bytes(server, model)}


def test_a_model_three_times_the_memory(report):
    large, _ = replay_model_and_trace()
    experts, others = sizes(large)
    available = (experts + others) * 37 // 100
    memory = available - 800 * MIB
    ours = ["--memory", memory, "--no-look-ahead"]
    sides = {
        "stock, all in memory": None,
        "moeplace": ours,
        "moeplace, `lru`": [*ours, "--policy", "lru"],
        "stock": None,
    }
    if machine.available_bytes() < experts + others + 1024 * MIB:
        pytest.skip("the whole model must fit in memory, for the side that has it all")
    rate, results = max(machine.direct_rate(large, threads) for threads in (1, 8)), {}
    for name, flags in sides.items():
        with nullcontext() if "all" in name else machine.only_available(available):
            results[name] = walk(large, flags)
    stock, whole = results["stock"], results["stock, all in memory"]
    for name, own in results.items():
        held = own["own"] - whole["own"] + own["mapped"]
        report(
            f"llama.cpp: {(experts + others) / 1e9:.1f} GB with {available / 2**30:.1f} GiB "
            f"available, --memory {memory // MIB:,} MiB; disk {rate / 1e9:.1f} GB/s",
            side=name,
            decode_tokens_a_second=f"{own['decode']:.2f}",
            against_stock=f"{own['decode'] / stock['decode']:.1f}x",
            of_all_in_memory=f"{own['decode'] / whole['decode']:.2f}",
            prompt_tokens_a_second=f"{own['prompt']:.1f}",
            prompt_against_stock=f"{own['prompt'] / stock['prompt']:.1f}x",
            MB_a_token=f"{own['read'] / 1e6:.0f}",
            start=f"{own['start']:.1f} s",
            read_at_start_of_other_weights=f"{own['before'] / others:.2f}",
            held_of_the_cap=f"{held / memory:.3f}" if sides[name] else "",
        )


def long_prompt(model, server, decoded_first):
    """From a cold page cache: some decoding, the prompt, and then 16 and 96 more tokens."""
    machine.forget(model)
    with server:
        if decoded_first:
            server.complete([FIRST_TOKEN], decoded_first)
        read = machine.bytes_read_by(server.process.pid)
        answer = server.complete(LONG_PROMPT, 1)
        figures = {"read": machine.bytes_read_by(server.process.pid) - read}
        figures["prompt"] = answer["timings"]["prompt_per_second"]
        for name, done, tokens in (("next", 1, 16), ("steady", 17, 96)):
            timings = server.complete(after(LONG_PROMPT, done), tokens, cache_prompt=True)[
                "timings"
            ]
            assert timings["prompt_n"] == 1
            figures[name] = 1e3 * tokens / (timings["prompt_ms"] + timings["predicted_ms"])
    return figures


def test_a_long_prompt(report):
    large, _ = replay_model_and_trace()
    size, build, context = large.stat().st_size, BUILDS[0], ["-c", 4096]
    if machine.available_bytes() < size + 2048 * MIB:
        pytest.skip("the whole model must fit in memory, for the sides that have it all")
    with machine.only_available(size * 37 // 100):
        memory, chosen = planned(ModelProfile.load(large), devices.hardware([]), None, [""])
        serve = Server(build, large, patience=600)
        serve.command = [sys.executable, "-m", "moeplace", "serve", str(large), "--no-state"]
        serve.command += ["--port", str(serve.port), "--llama-server", str(build / "llama-server")]
        ours = ["--memory", memory, "--no-look-ahead"]
        results = {
            "`serve`, empty cache": long_prompt(large, serve, 0),
            "its flags without look-ahead, after 96 tokens": long_prompt(
                large, Server(build, large, *chosen, ours=ours, patience=600), 96
            ),
        }
    stock = {"stock, all in memory": context, "the same with `serve`'s flags": chosen}
    for name, flags in stock.items():
        results[name] = long_prompt(large, Server(build, large, *flags, patience=600), 0)
    for name, own in results.items():
        report(
            f"llama.cpp: a prompt of {len(LONG_PROMPT):,}; serve chose {' '.join(chosen)} and "
            f"--memory {memory // MIB:,} MiB",
            side=name,
            read_of_the_file=f"{own['read'] / size:.2f}",
            prompt_tokens_a_second=f"{own['prompt']:.1f}",
            of_the_faster_stock=f"{own['prompt'] / max(results[n]['prompt'] for n in stock):.2f}",
            steady_tokens_a_second=f"{own['steady']:.2f}",
            next_16_of_steady=f"{own['next'] / own['steady']:.2f}",
        )


def test_three_tiers(report, tmp_path):
    """It counts bytes, so a GPU that is no faster than the CPU will do."""
    large, _ = replay_model_and_trace()
    (experts, others), stats, warm_up, tokens = sizes(large), tmp_path / "stats.json", 256, 384

    # These stay in host memory beside a GPU.
    embeddings = Checkpoint(large).tensor("token_embd.weight").nbytes

    def read_a_token(host_bytes, *flags):
        ours = ["--memory", host_bytes, "--no-look-ahead", "--stats", stats]
        with Server(BUILDS[0], large, *flags, ours=ours, patience=600) as server:
            server.complete([FIRST_TOKEN], warm_up)
            before = machine.bytes_read_by(server.process.pid)
            server.complete([FIRST_TOKEN + warm_up], tokens)
            return (machine.bytes_read_by(server.process.pid) - before) / tokens, counts(stats)

    results = {"one cache of 3/8": read_a_token(others + experts * 3 // 8)}
    with remote_gpu(BUILDS[0], threads=2) as gpu:
        flags = [*gpu, "-ngl", 99, "--cpu-moe", "--moe-cache-mib", experts // 8 // MIB]
        results["1/8 on the GPU, 1/4 in host memory"] = read_a_token(
            embeddings + experts // 4, *flags, "--moe-cache-cpu-share", 0.95
        )
    for name, (read, counted) in results.items():
        report(
            "llama.cpp: its cache on a GPU, above ours",
            caches=name,
            host_slots=counted["slots"],
            MB_a_token=f"{read / 1e6:.0f}",
            of_one_cache=f"{read / results['one cache of 3/8'][0]:.2f}",
        )


def test_granite(report):
    """The servers take turns, a question at a time. The first question only warms them up."""
    model = granite("Q4_K_M", BUILDS[0])
    experts, others = sizes(model)
    half = ["--memory", others + experts // 2]
    sides = {
        "stock": None,
        "room for all": ["--memory", "2G"],
        "half": half,
        "half, no look-ahead": [*half, "--no-look-ahead"],
        "half, `lru`": [*half, "--policy", "lru"],
    }
    timings, texts, read, disk = defaultdict(list), defaultdict(list), defaultdict(list), []
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server(BUILDS[0], model, ours=flags))
            for name, flags in sides.items()
        }
        for question in QUESTIONS * 2:
            disk.append(machine.direct_rate(model, 8))
            chat = {"messages": [{"role": "user", "content": question}]}
            for name, server in servers.items():
                prompt, before = (
                    server.ask("apply-template", chat)["prompt"],
                    machine.bytes_read_by(server.process.pid),
                )
                answer = server.complete(prompt, 64)
                read[name].append((machine.bytes_read_by(server.process.pid) - before) / 64)
                timings[name].append(answer["timings"])
                texts[name].append(answer["content"])

    def rate(name, phase):
        counted = timings[name][1:]
        return 1e3 * sum(t[f"{phase}_n"] for t in counted) / sum(t[f"{phase}_ms"] for t in counted)

    for name in sides:
        assert texts[name] == texts["stock"]
        ceiling = min(rate("stock", "predicted"), fmean(disk) / max(fmean(read[name][1:]), 1))
        report(
            f"llama.cpp: Granite Q4_K_M; disk {fmean(disk) / 1e9:.1f} GB/s",
            side=name,
            decode_tokens_a_second=f"{rate(name, 'predicted'):.1f}",
            of_stock=f"{rate(name, 'predicted') / rate('stock', 'predicted'):.2f}",
            of_the_ceiling=f"{rate(name, 'predicted') / ceiling:.2f}",
            prompt_of_stock=f"{rate(name, 'prompt') / rate('stock', 'prompt'):.2f}",
            MB_a_token=f"{fmean(read[name][1:]) / 1e6:.0f}",
        )
