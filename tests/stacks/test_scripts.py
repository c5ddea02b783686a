"""Real training scripts are killed and resumed: intact, and without each thing that they track."""

import pytest

from tests.stacks.corpus import FOLDER, SCRIPTS
from tests.stacks.harness import Variant, table_row

pytestmark = pytest.mark.slow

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
def test_a_script_resumes_exactly_unless_it_forgets_something(script, tmp_path, record_property):
    results = [
        Variant(script, removed, tmp_path / str(index)).measure()
        for index, removed in enumerate([None, *script.removals])
    ]
    record_property("counts", table_row(results))
    intact = results[0]
    assert not intact.differs
    # The resumed job did not start over, and it repeated enough steps to compare.
    assert intact.resumed.steps < intact.unbroken.steps
    assert intact.killed.steps + intact.resumed.steps - intact.unbroken.steps >= 4
    # What a script tracks has no effect on a run that is not interrupted.
    assert {result.unbroken.digest for result in results} == {intact.unbroken.digest}
    assert {result.removed for result in results[1:] if not result.differs} == script.saved_anyway


def test_each_file_is_in_the_corpus():
    assert {path.stem for path in FOLDER.glob("*.py")} == {"digest", *(s.name for s in SCRIPTS)}
