"""The manual's page of warnings and errors quotes the messages that the code has."""

import ast
import re

import pytest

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


@pytest.fixture(scope="module")
def quotes():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    warnings, _, errors = page.partition("## Errors")
    cells = re.findall(r"^\|(.*?)\|", warnings, re.M) + re.findall(r"^\|.*?\|(.*?)\|", errors, re.M)
    return [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]


def test_each_quote_is_from_a_message(nodes, quotes):
    messages = "\n".join(map(text_of, nodes))
    assert len(quotes) > 50
    assert [quote for quote in quotes if quote not in messages] == []


def test_each_warning_is_quoted(nodes, quotes):
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
    warning = re.compile(r"warn|.*\._warn_once|.*\.warnings\.append")
    texts = [text_of(call.args[0]) for call in calls if warning.fullmatch(ast.unparse(call.func))]
    written_in_place = [text for text in texts if len(text) > 20]
    assert len(written_in_place) > 50
    assert [text for text in written_in_place if not any(quote in text for quote in quotes)] == []
