"""Editors read the stub's docstrings, and `help` reads the extension's. They say the same."""

import ast
from enum import Enum
from pathlib import Path

from moeplace import _native

DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


def documented(node, thing, prefix=""):
    """For each public definition within `node`: its name, and both docstrings."""
    for child in node.body:
        if isinstance(child, DEFINITIONS) and not child.name.startswith("_"):
            member = getattr(thing, child.name)
            yield prefix + child.name, ast.get_docstring(child), member.__doc__
            # The enums' methods are made at run time, so only the stub documents them.
            if isinstance(member, type) and not issubclass(member, Enum):
                yield from documented(child, member, f"{child.name}.")


def test_every_public_name_has_the_extensions_docstring():
    stub = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_bytes())
    found = list(documented(stub, _native))
    assert "ExpertPool.resize" in [name for name, _, _ in found]
    for name, in_stub, in_extension in found:
        assert in_stub, name
        assert in_stub.split() == (in_extension or "").split(), name
