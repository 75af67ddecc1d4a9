"""Plans for SGLang, vLLM and TensorRT-LLM: what each can do, its flags, and the gateway."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from configs import GIB, MIB, codes, estimate, planned
from moeplace import Hardware, PlanError, plan
from servers import free_port, serving

MODEL, DRAFTING = estimate(), estimate(num_nextn_predict_layers=1).replace(name="org/m")


def flags(made):
    """By flag: its last value, or True."""
    pairs = pairwise([*made.launch_args(), "--"])
    return {a: b.startswith("--") or b for a, b in pairs if a.startswith("--")}


def test_sglang_pages_equal_slots_and_does_not_draft_then():
    made = planned(DRAFTING, 8 * GIB, 32 * GIB, runtime="sglang", policy=None)
    given, resident = flags(made), made.expert_cache.device_slots // 16
    assert (given["--enable-paged-experts"], given["--mem-fraction-static"]) == (True, "0.7")
    assert given["--paged-experts-num-resident"] == str(resident) == "26"
    assert made.pool().slots_per_layer == [resident] * 16
    assert (made.draft_tokens, "--speculative-algorithm" in given) == (0, False)
    assert "--paged-experts-enable-disk" not in given


def test_sglang_uses_its_disk_tier_only_for_checkpoints_that_it_can():
    made = planned(MODEL, 8 * GIB, 3 * GIB, runtime="sglang")
    given = flags(made)
    assert (given["--paged-experts-enable-disk"], "disk_copy_needed" in codes(made)) == (True, True)
    # No layer has more slots on the device than rows on the host.
    assert given["--paged-experts-host-memory-gb"] == str(15 * 16 * 12 / 1024)
    assert given["--paged-experts-num-resident"] == "15"
    with pytest.raises(PlanError, match="a tensor for each expert"):
        planned(MODEL.replace(storage="stacked"), 8 * GIB, 3 * GIB, runtime="sglang")


def test_sglang_offloads_whole_layers_where_top_k_slots_do_not_fit():
    made = planned(MODEL, 1300 * MIB, 99 * GIB, runtime="sglang")
    assert (made.expert_cache, made.streams_layers) == (None, True)
    assert flags(made)["--cpu-offload-gb"] == "13"


def test_vllm_with_no_expert_on_the_gpu_is_a_plan():
    made = planned(MODEL, GIB, 99 * GIB, runtime="vllm")
    assert (made.bytes_of("experts"), made.expert_cache, made.streams_layers) == (0, None, False)
    given = flags(made)
    assert (given["--cpu-offload-gb"], given["--cpu-offload-params"]) == ("12", "experts")
    assert given["--kv-cache-memory-bytes"] == str(made.bytes_of("kv_cache"))
    with pytest.raises(ValueError, match="no pool"):
        made.pool()
    smaller = planned(MODEL, 500 * MIB, 99 * GIB, runtime="vllm")
    assert (smaller.streams_layers, "--cpu-offload-params" in flags(smaller)) == (True, False)


def test_pinned_buffers_are_counted_as_the_allocator_rounds_them():
    # A layer's two tensors have 544 and 272 MiB, and take 1,024 and 512.
    odd = estimate(moe_intermediate_size=1088)
    assert planned(odd, GIB, 24 * GIB, runtime="vllm").host_bytes == 24 * GIB
    with pytest.raises(PlanError, match="vllm has no disk tier"):
        planned(odd, GIB, 16 * GIB, runtime="vllm")


def test_vllm_takes_its_fraction_of_the_whole_card():
    shared = Hardware(device_free_bytes="40G", device_total_bytes="80G")
    assert flags(plan(MODEL, hardware=shared, runtime="vllm"))["--gpu-memory-utilization"] == "0.35"


def test_trtllm_runs_only_what_fits_on_a_gpu():
    with pytest.raises(PlanError, match="no expert offload"):
        planned(MODEL, 8 * GIB, 99 * GIB, runtime="trtllm")
    with pytest.raises(PlanError, match="needs a GPU"):
        planned(MODEL, 0, 99 * GIB, runtime="trtllm")
    made = planned(MODEL, 40 * GIB, GIB, runtime="trtllm", policy=None)
    spare = float(flags(made)["--free_gpu_memory_fraction"]) * (40 * GIB - MODEL.total_bytes)
    assert MODEL.total_bytes + spare == pytest.approx(28 * GIB, rel=0.001)


@pytest.mark.parametrize(
    ("runtime", "prefill", "decode", "drafts"),
    [
        ("sglang", "-mode prefill", "-mode decode", "-steps 3 --speculative-num-draft-tokens 4"),
        ("vllm", "kv_producer", "kv_consumer", '{"method": "mtp", "num_speculative_tokens": 3}'),
        ("trtllm", "--server_role context", "--server_role generation", "max_draft_len=3"),
    ],
)
def test_roles_and_drafting_reach_the_command(runtime, prefill, decode, drafts):
    def found(worker):
        command = planned(DRAFTING, 80 * GIB, GIB, runtime=runtime, worker=worker).launch_command()
        assert "org/m" in command
        return [words in " ".join(command) for words in (prefill, decode, drafts)]

    assert found("regular") == [False, False, True]
    assert found("prefill") == [True, False, False]
    assert found("decode") == [False, True, True]


def test_flags_and_specs_need_a_runtime_and_a_url():
    own = planned(MODEL, 80 * GIB, GIB)
    for call in (own.launch_args, lambda: own.worker_spec("http://127.0.0.1:1")):
        with pytest.raises(PlanError, match="runtime="):
            call()
    with pytest.raises(ValueError, match="scheme"):
        planned(MODEL, 80 * GIB, GIB, runtime="vllm").worker_spec("localhost:8000")


def ask(url, body=None):
    data = body and json.dumps(body).encode()
    request = Request(url, data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=10) as reply:
        return reply.status, json.loads(reply.read())


def eventually(attempt):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if result := attempt():
                return result
        except OSError:
            pass
        time.sleep(0.05)
    pytest.fail("the gateway did not answer in time")


def stand_in(path, _):
    if path == "/v1/models":
        return 200, {}, b'{"object": "list", "data": [{"id": "org/m", "object": "model"}]}'
    return (200 if path == "/health" else 404), {}, b"{}"


@pytest.mark.skipif(sys.platform != "linux", reason="the gateway is installed on Linux only")
def test_the_real_gateway_registers_each_kind_of_worker():
    port, wanted = free_port(), {}
    command = [Path(sys.executable).with_name("smg"), "launch", "--host", "127.0.0.1"]
    command += ["--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    command += ["--disable-tokenizer-autoload", "--disable-health-check"]
    workers = f"http://127.0.0.1:{port}/workers"
    with ExitStack() as stack:
        gateway = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        stack.enter_context(gateway)
        stack.callback(gateway.kill)
        eventually(lambda: ask(workers))
        for runtime in ("sglang", "vllm", "trtllm"):
            for role in ("regular", "prefill", "decode"):
                url = stack.enter_context(serving(stand_in))
                made = planned(DRAFTING, 80 * GIB, GIB, runtime=runtime, worker=role)
                assert ask(workers, made.worker_spec(url))[0] == 202
                port = 8998 if (runtime, role) == ("sglang", "prefill") else None
                wanted[url] = [runtime, role, port, "org/m"]
        listed = eventually(lambda: len(found := ask(workers)[1]["workers"]) == 9 and found)
    keys = ("runtime_type", "worker_type", "bootstrap_port", "model_id")
    assert {worker["url"]: list(map(worker.get, keys)) for worker in listed} == wanted
