"""The planner's estimate of decoding speed, against real runs of llama.cpp on the CPU.

llama-cpp-python runs them, as pip builds it for this processor.
"""

import os
import time
from contextlib import closing
from itertools import islice

import pytest

from ggufs import granite
from llama_workloads import QUESTIONS, replay_model_and_trace, sizes
from moeplace import Hardware, ModelProfile, Rates, estimate_speed, llama, plan
from moeplace.cli.demo import bundled_trace
from programs import BUILDS
from replay_model import FIRST_TOKEN

pytest.importorskip("llama_cpp")

WARMUP_TOKENS = 64


def decode_seconds(llm, prompt, tokens):
    answer = llm.generate(prompt, temp=0)
    next(answer)
    start = time.perf_counter()
    assert len(list(islice(answer, tokens))) == tokens
    return time.perf_counter() - start


def granite_rate(llm):
    chat = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    chat += "<|start_of_role|>assistant<|end_of_role|>"
    prompts = [llm.tokenize(chat.format(text).encode(), special=True) for text in QUESTIONS[:4]]
    _, *seconds = (decode_seconds(llm, prompt, 48) for prompt in prompts)
    return 48 * len(seconds) / sum(seconds)


def replay_rate(llm):
    # A prompt fills the cache faster than decoding would.
    prompt = list(range(FIRST_TOKEN, FIRST_TOKEN + WARMUP_TOKENS))
    return 48 / decode_seconds(llm, prompt, 48)


@pytest.mark.parametrize("name", ["granite", "replay"])
def test_the_estimate_at_three_cache_sizes(name, report):
    if name == "granite":
        model, trace, rate = granite("Q4_K_M", BUILDS[0]), bundled_trace(), granite_rate
    else:
        (model, trace), rate = replay_model_and_trace(), replay_rate
    profile, (experts, others) = ModelProfile.load(model), sizes(model)
    settings = {"look_ahead": name == "granite", "n_threads": os.cpu_count(), "verbose": False}
    for share in (8, 4, 2):
        memory = others + experts // share
        # The machine's speed drifts, so its rates are the mean of those before and after the run.
        before = Rates.measure(model)
        with closing(llama.load(model, memory=memory, **settings)) as llm:
            measured = rate(llm)
        after = Rates.measure(model)
        rates = Rates(host=(before.host + after.host) // 2, disk=(before.disk + after.disk) // 2)
        made = plan(profile, hardware=Hardware(device_free_bytes=0), memory=memory)
        typical = estimate_speed(made, profile, rates=rates)
        traced = estimate_speed(made, profile, rates=rates, trace=trace, warmup=WARMUP_TOKENS)
        report(
            "The planner's estimate for llama.cpp, in tokens a second",
            model=name,
            experts_cached=f"1/{share}",
            memory_and_disk=f"{rates.host / 1e9:.1f} and {rates.disk / 1e9:.2f} GB/s",
            measured=f"{measured:.2f}",
            estimate=f"{typical.tokens_per_second:.2f}",
            its_range=f"{typical.slowest:.1f} to {typical.fastest:.1f}",
            error=f"{typical.tokens_per_second / measured - 1:+.0%}",
            error_with_a_trace=f"{traced.tokens_per_second / measured - 1:+.0%}",
        )
