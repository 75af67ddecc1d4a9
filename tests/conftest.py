import shlex

import pytest

import moeplace
from moeplace import reference
from moeplace.cli import main

pytest.register_assert_rewrite("ledger", "models")


@pytest.fixture(params=[moeplace, reference], ids=["rust", "reference"])
def impl(request):
    """Each implementation of placement in turn."""
    return request.param


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Runs a command line in `tmp_path`, for its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
