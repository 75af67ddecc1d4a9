"""The tiers, with copies that are late, out of order, or fail halfway."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from moeplace import ExpertPool
from moeplace.hf.copiers import UploadCopier
from moeplace.hf.devices import Device
from moeplace.hf.slots import Slots
from moeplace.hf.tiers import Tier
from moeplace.hf.workers import Workers

LAYERS, EXPERTS = 3, 8


class UnrulyCopier:
    """Writes (layer, expert) into a slot, a half at a time."""

    def __init__(self, slots, seed, failures):
        self.slots, self.random, self.failures = slots, random.Random(seed), failures
        self.threads = ThreadPoolExecutor(8)

    def start(self, loads, prefill):
        return [self.threads.submit(self.copy, *load) for load in loads.tolist()]

    def stop(self):
        self.threads.shutdown(cancel_futures=True)
        self.threads = ThreadPoolExecutor(8)

    def copy(self, layer, expert, slot):
        self.slots[slot] = -1
        for half, value in enumerate((layer, expert)):
            time.sleep(self.random.random() ** 3 / 1000)
            if self.random.random() < self.failures:
                raise OSError("the drive failed")
            self.slots[slot, half] = value


class SlowDevice(Device):
    def copy(self, target, source, after):
        target[0] = source[0]
        time.sleep(0.0002)
        target[1] = source[1]


def build(count, host_count, seed, failures):
    """A tier and its slots. With a `host_count`, a host's tier feeds it."""
    pool, slots = ExpertPool(LAYERS, EXPERTS, slots=count), torch.full((count, 2), -1)
    if not host_count:
        return Tier(pool, UnrulyCopier(slots, seed, failures)), slots
    host, host_slots = build(host_count, 0, seed, failures)
    source, target = (Slots(lambda *_, m=m: m, len(m), 2, None) for m in (host_slots, slots))
    return Tier(pool, UploadCopier(host, source, SlowDevice(slots.device), target)), slots


def run_pass(tier, slots, rng):
    tokens = rng.choice([1, 1, 1, 5])
    for layer in range(LAYERS):
        routing, used = rng.random((tokens, EXPERTS)).argsort()[:, :3], []
        tier.serve(
            layer,
            routing,
            lambda expert, slot, used=used: used.append((expert, slots[slot].tolist())),
            prefill=tokens > 1,
            guess=(lambda: rng.permutation(EXPERTS)[:3]) if layer + 1 < LAYERS else None,
        )
        assert sorted(used) == [(expert, [layer, expert]) for expert in np.unique(routing)]


@pytest.mark.parametrize("failures", [0, 0.01])
@pytest.mark.parametrize(
    ("count", "host_count"), [(1, 0), (4, 0), (12, 0), (2, 1), (7, 3), (6, 14)]
)
def test_an_expert_is_used_once_and_only_when_whole(count, host_count, failures):
    (tier, slots), rng = build(count, host_count, count, failures), np.random.default_rng(count)
    failed = 0
    for _ in range(60):
        try:
            run_pass(tier, slots, rng)
        except OSError:
            failed += 1
    assert 0 < failed < 60 if failures else failed == 0


def test_residents_are_used_while_the_others_arrive():
    (tier, _), order = build(8, 0, 0, 0), []
    tier.serve(0, np.array([5, 6]), lambda *_: None)
    tier.serve(0, np.array([1, 5, 2, 6]), lambda expert, _: order.append(expert))
    assert (sorted(order[:2]), order[2:]) == ([5, 6], [1, 2])


def test_workers_survive_an_interrupt_before_any_instruction():
    """Python checks for signals at fewer places than this, but at no others."""
    workers, stops = Workers(2), 0
    for moment in range(200):
        left = iter(range(moment))

        def trace(frame, event, _, left=left):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(left, None) is None:
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        try:
            sys.settrace(trace)
            workers.submit(time.sleep, 0.001).result()
        except KeyboardInterrupt:
            stops += 1
        finally:
            sys.settrace(previous)
        workers.stop()
        assert workers.submit(abs, -moment).result() == moment
    assert stops > 30
