import json
import subprocess
import sys

import pytest

from support import POLICIES


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_the_demos_table_and_json_agree():
    table = python("-m", "moeplace", "demo")
    rows = json.loads(python("-m", "moeplace", "demo", "--json").stdout)["policies"]
    assert (table.returncode, table.stderr) == (0, "")
    assert {row["policy"] for row in rows} >= set(POLICIES)
    printed = [line.split()[:2] for line in table.stdout.splitlines()]
    for row in rows:
        assert [row["policy"], f"{row['loads_per_token']:.1f}"] in printed
        assert 0.5 < row["hit_rate"] < 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "COMMAND"), (["dmeo"], "dmeo"), (["demo", "--slots-per-layer", "-1"], "got -1")],
)
def test_a_mistake_is_one_line_and_status_2(arguments, cause):
    run = python("-m", "moeplace", *arguments)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert cause in run.stderr


def test_importing_brings_in_only_numpy():
    program = """
import sys, numpy
before = set(sys.modules)
import moeplace
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert set(python("-c", program).stdout.split()) - {"numpy"} == {"moeplace"}
