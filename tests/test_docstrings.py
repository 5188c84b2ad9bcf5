"""Every module and class of the source says what it is for."""

import ast
from pathlib import Path

import pytest

import tierd
import tierd_client


@pytest.mark.parametrize("package", [tierd, tierd_client], ids=lambda package: package.__name__)
def test_every_module_and_class_has_a_docstring(package):
    files = [path for path in Path(package.__path__[0]).rglob("*.py") if "_pb2" not in path.name]
    missing = [
        f"{path}: {getattr(node, 'name', 'the module')}"
        for path in files
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert files and not missing
