"""The troubleshooting page has every warning code, and quotes errors that the source has."""

import ast
import re
from typing import get_args

import pytest

from keepstep.runtime.warnings import Code
from tests.support.processes import ROOT


def text_of(node):
    """A string in the code, with `{}` for each part that is filled in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(text_of, node.values))
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return node.value if is_text else "{}"


@pytest.fixture(scope="module")
def nodes():
    trees = [ast.parse(file.read_text()) for file in ROOT.glob("src/**/*.py")]
    return [node for tree in trees for node in ast.walk(tree)]


WARNINGS, _, ERRORS = (ROOT / "docs/troubleshooting.md").read_text().partition("## Errors")


def test_each_quote_is_from_an_error(nodes):
    cells = re.findall(r"^\|.*?\|(.*?)\|", ERRORS, re.M)
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    messages = "\n".join(map(text_of, nodes))
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in messages] == []


def test_each_code_has_one_row():
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", WARNINGS, re.M)) == sorted(get_args(Code))


def test_each_code_is_issued_somewhere(nodes):
    strings = [node.value for node in nodes if isinstance(node, ast.Constant)]
    # One occurrence is the list of codes itself. mypy rejects a code that is not in that list.
    assert [code for code in get_args(Code) if strings.count(code) < 2] == []
