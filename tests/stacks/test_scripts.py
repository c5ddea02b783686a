"""Real training scripts are killed and resumed: intact, and without each thing that they track."""

import re

import pytest

from tests.stacks.corpus import FOLDER, SCRIPTS
from tests.stacks.harness import Variant, table_row
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs/reliability.md").read_text()
PUBLISHED = {
    name: list(map(int, re.findall(r"\d+", counts)))
    for name, counts in re.findall(r"^\| `(\w+)` \|[^|]*((?:\| \d+ )+)\|$", MANUAL, re.MULTILINE)
}

# These stay in `make test`.
SHORT = {"pytorch_loop"}
each_script = pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            script, id=script.name, marks=[] if script.name in SHORT else pytest.mark.matrix
        )
        for script in SCRIPTS
    ],
)


@each_script
def test_each_removal_that_matters_is_reported_and_nothing_else_is(script, tmp_path):
    results = [
        Variant(script, removed, tmp_path / str(index)).measure()
        for index, removed in enumerate([None, *script.removals])
    ]
    intact = results[0]
    assert not intact.differs
    # The resumed job did not start over, and it repeated enough steps to compare.
    assert intact.resumed.steps < intact.unbroken.steps
    assert intact.killed.steps + intact.resumed.steps - intact.unbroken.steps >= 4
    # What a script tracks has no effect on a run that is not interrupted.
    assert {result.unbroken.digest for result in results} == {intact.unbroken.digest}
    assert {result.removed for result in results[1:] if not result.differs} == script.saved_anyway
    for result in results:
        if result.differs:
            assert result.resume_report, result.removed
            assert result.checked["verdict"] == "differs", (result.removed, result.checked)
        else:
            assert (result.warnings, result.checked["verdict"]) == ([], "exact"), result.removed
    assert table_row(results) == PUBLISHED.get(script.name)


def test_the_published_totals_are_the_sums_of_the_rows():
    rows = [PUBLISHED[script.name] for script in SCRIPTS]
    total = re.search(rf"^\| \*\*All {len(rows)}\*\* \|[^|]*\|(.*)", MANUAL, re.MULTILINE)[1]
    assert list(map(int, re.findall(r"\d+", total))) == list(map(sum, zip(*rows, strict=True)))


def test_each_file_is_in_the_corpus():
    assert {path.stem for path in FOLDER.glob("*.py")} == {"digest", *(s.name for s in SCRIPTS)}
