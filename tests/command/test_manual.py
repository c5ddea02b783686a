"""What the manual shows the command printing is what it prints."""

import re
import shlex

import pytest

from tests.support.command import keepstep_command
from tests.support.processes import ROOT


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


def outline(text):
    """Without the figures, which differ in their last digits between machines."""
    return re.sub(r"\b[0-9a-f]{12}\b|(?<![\w/-])-?[0-9][0-9.,e-]*|[▁-█]|[┤│].*", "#", text).split()


@pytest.mark.parametrize("page", ["README.md", "docs/command.md"])
def test_the_transcripts_are_real(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    exec("".join(blocks("docs/command.md", "python")), {})
    transcripts = re.findall(
        r"^\$ keepstep (.*)\n((?:(?!\$).*\n)+)", "".join(blocks(page, "console")), re.MULTILINE
    )
    assert len(transcripts) >= 3
    for call, shown in transcripts:
        printed = keepstep_command(*shlex.split(call), status=int(call.startswith("diff"))).output
        assert outline(printed) == outline(shown)
