"""Engines' recordings, and tables as people save them."""

import base64
import gzip
import io
import json
import struct
import zipfile

import numpy as np
import pytest

from models import FAMILIES, write_family
from moeplace import Trace
from support import public_file

IDS = np.random.default_rng(0).random((6, 2, 4)).argsort()[..., :2]
"""Three prompt tokens and three decode tokens, of two layers with top-2 of 4."""
WITH_DENSE = np.pad(IDS, [(0, 0), (1, 0), (0, 0)])
USAGE = {"prompt_tokens": 3, "completion_tokens": 4}


@pytest.fixture
def load(tmp_path):
    def run(content, **keywords):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return Trace.load(tmp_path / "trace", **{"num_experts": 4} | keywords)

    return run


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def vllm(ids, usage=USAGE):
    return {"choices": [{"routed_experts": b64(npy(ids.astype(np.uint8)))}], "usage": usage}


def sglang(ids):
    return {"meta_info": {"routed_experts": b64(ids.astype("<i4").tobytes()), **USAGE}}


RESPONSES = {
    "vllm": vllm(WITH_DENSE),
    "older vllm": {
        "prompt_routed_experts": WITH_DENSE[:3].tolist(),
        "choices": [{"routed_experts": WITH_DENSE[3:].tolist()}],
    },
    "sglang": sglang(WITH_DENSE),
    "sglang openai": {
        "sglext": {"routed_experts": sglang(WITH_DENSE)["meta_info"]["routed_experts"]},
        "usage": USAGE,
    },
}
CONTAINERS = {
    "lines": lambda response: f"{json.dumps(response)}\r\n\r\n" * 2,
    "list": lambda response: json.dumps([response] * 2, indent=1).encode("utf-16"),
    "events": lambda response: f"data: {json.dumps(response)}\n\n" * 2 + "data: [DONE]",
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("engine", RESPONSES)
def test_responses(load, engine, container):
    with pytest.warns(UserWarning, match="dense ones are: 0$"):
        trace = load(CONTAINERS[container](RESPONSES[engine]), num_layers=3, top_k=2)
    assert trace.experts.tolist() == IDS.tolist() * 2
    assert trace.prefill.tolist() == [True, True, True, False, False, False] * 2
    assert (trace.step.tolist(), trace.request.tolist()) == (
        [0, 0, 0, 1, 2, 3, 4, 4, 4, 5, 6, 7],
        [0] * 6 + [1] * 6,
    )


def test_a_model_supplies_sglangs_shape(load, tmp_path):
    write_family(tmp_path, FAMILIES["deepseek-v3"])
    with pytest.warns(UserWarning, match="dense"):
        trace = load(json.dumps(sglang(WITH_DENSE)), num_experts=None, model=tmp_path)
    assert (trace.experts.tolist(), trace.num_experts) == (IDS.tolist(), 4)


def test_skipped_prompt_rows_aborted_requests_and_uncaptured_tokens(load):
    assert load(json.dumps(vllm(IDS[2:]))).prefill.tolist() == [True, False, False, False]
    with pytest.warns(UserWarning, match="skipped 1 responses"):
        assert load(json.dumps([{"meta_info": {"routed_experts": ""}}, vllm(IDS)])).num_tokens == 6
    with pytest.warns(UserWarning, match="dropped 2 tokens"):
        assert load(json.dumps(vllm(IDS * (np.arange(6) > 1)[:, None, None]))).num_tokens == 4


def test_npy(load):
    for array, keywords in [
        (IDS, {}),
        (IDS.reshape(-1, 2), {"num_layers": 2}),
        (IDS.ravel(), {"num_layers": 2, "top_k": 2}),
    ]:
        assert load(gzip.compress(npy(array)), **keywords).experts.tolist() == IDS.tolist()


def mct1(records):
    group = struct.pack("<5I2d3QIQ", 0, 4, 2, 5, 7, 1, 1, 0, 0, 0, 1, 99)
    body = (struct.pack("<3i", n, 2, ids.size) + ids.astype("<i4").tobytes() for n, ids in records)
    return b"MCT1" + struct.pack("<3I", 8, 2, 1) + group + b"".join(body)


MCT1 = mct1(
    [(5, IDS[:3, 0]), (7, IDS[2, 1]), *((n, IDS[t, n // 7]) for t in (3, 4, 5) for n in (5, 7))]
)


def test_llama_cpp(load):
    trace, expected = load(MCT1, num_experts=None), IDS.copy()
    expected[:2, 1] = -1
    assert (trace.experts.tolist(), trace.num_experts) == (expected.tolist(), 4)
    assert trace.step.tolist() == [0, 0, 0, 1, 2, 3]


ROUTINGS = [(t, n + 1, *IDS[t, n]) for t in range(6) for n in range(2)]
TABLES = {
    "wide": "token,layer,expert_0,expert_1\n"
    + "".join("{},{},{},{}\n".format(*r) for r in ROUTINGS),
    "by layer": "layer,pos,e0,e1\n"
    + "".join("{1},{0},{2},{3}\n".format(*r) for r in ROUTINGS[::2] + ROUTINGS[1::2]),
    "list": "token,layer,experts\n" + "".join('{},{},"[{} {}]"\n'.format(*r) for r in ROUTINGS),
    "long": "token,layer,expert\n"
    + "".join("{0},{1},{2}\n{0},{1},{3}\n".format(*r) for r in ROUTINGS),
    "no token": "layer,expert_id\n" + "".join("{1},{2}\n{1},{3}\n".format(*r) for r in ROUTINGS),
    "restarts": "token,layer,k,expert\n"
    + "".join(f"{t % 3},{n},0,{a}\n{t % 3},{n},1,{b}\n" for t, n, a, b in ROUTINGS),
}
SAVED = {
    "clean": str,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", ", "),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "blank rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "title": lambda text: ("Routing, by layer: caf\xe9\n" + text).encode("cp1252"),
    "upper case": str.upper,
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("table", TABLES)
def test_tables(load, table, saved):
    trace = load(SAVED[saved](TABLES[table]))
    assert (trace.experts.tolist(), trace.step.tolist()) == (IDS.tolist(), list(range(6)))


def test_a_table_with_steps_requests_and_phases(load):
    rows = ["0,a,prefill,0,1", "0,a,Prefill,0,2", "1,a,decode,0,3", "1,b,decode,0,1"]
    trace = load(
        "\n".join(["# n_expert=9", "step,request,phase,layer,e0", *rows]), num_experts=None
    )
    assert (trace.num_experts, trace.experts.ravel().tolist()) == (9, [1, 2, 3, 1])
    assert (trace.step.tolist(), trace.request.tolist()) == ([0, 0, 1, 1], [0, 0, 0, 1])
    assert trace.prefill.tolist() == [True, True, False, False]


def test_another_engines_own_file():
    trace = Trace.load(public_file("native/gpt-oss-120b.route.csv"))
    assert (trace.experts.shape, trace.num_experts, trace.prefill.sum()) == ((149, 36, 2), 128, 85)
    assert (trace.experts[0, 0].tolist(), (trace.experts >= 0).sum()) == ([83, 30], 10_560)
    assert len(set(trace.step)) == 1 + 64


def torch_file():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(vllm(IDS))[:-9], "JSON is cut short"),
        ("[" * 100_000, "not valid"),
        ('{"choices": [{"text": "hi"}]}', "no response has routed_experts"),
        ('{"routed_experts": "a$b"}', "response 1: .*not valid base64"),
        (json.dumps(sglang(IDS)), "give num_layers and top_k or model"),
        (json.dumps(vllm(IDS * 0)), "every id is zero"),
        (json.dumps([vllm(IDS), vllm(WITH_DENSE)]), "differ in layers"),
        (
            json.dumps(vllm(IDS, {"prompt_tokens": 1, "completion_tokens": 2})),
            "6 rows for 3 tokens",
        ),
        (npy(IDS)[:-1], "too short"),
        (npy(IDS + 1), "is 4, but expert ids run from 0 to 3"),
        (gzip.compress(npy(IDS))[:-20], "gzip data is cut short"),
        (torch_file(), "a pickle"),
        (MCT1[:-1], "cut short"),
        (MCT1[:30], "cut short"),
        (mct1([]), "no records"),
        (mct1([]) + struct.pack("<3i", 0, 2, 2**31 - 2), "cut short"),
        (mct1([(0, IDS)]) + struct.pack("<3i", 1, 2**30, 0), "the limit is"),
        (TABLES["wide"][:-3], "line 13: it has 3 of 4 columns"),
        (TABLES["long"].rsplit("\n", 2)[0], "cut short"),
        ("layer,expert\n0,x\n", "line 2: an expert is 'x'"),
        ("token,layer,expert\nn/a,0,1\n", "token is 'n/a'"),
        ("layer,expert\n0,1.5\n", "not a whole number"),
        ("layer,expert\n0,4294967297\n", "out of range"),
        ("layer,expert\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_is_named_with_its_fault(load, content, message):
    with pytest.raises(ValueError, match=f"trace: .*{message}"):
        load(content)


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**32 + 1)
    with pytest.raises(ValueError, match="more than the limit"):
        Trace.load(tmp_path / "huge")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "content",
    [MCT1, npy(IDS), json.dumps(vllm(IDS)).encode(), TABLES["restarts"].encode()],
    ids=range(4),
)
def test_a_mutated_file_is_a_value_error_or_a_trace(load, content):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(600):
        mutated = bytearray(content)
        mutated[rng.integers(len(content))] = rng.choice([*b'\0\1\x7f\xff"-,9\n{'])
        try:
            outcomes.add(type(load(bytes(mutated))))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {Trace, ValueError}
