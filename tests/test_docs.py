"""The code in the manual, and the examples, run as they are printed."""

import os
import re

import pytest

import keepstep
from benchmarks import chart
from tests.support import processes
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def preload_for(code):
    """The imports of the framework that a script imports, or of the slowest one of several."""
    for modules in (processes.TENSORFLOW, processes.TORCH, processes.JAX):
        if re.search(rf"^(import|from) .*\b({'|'.join(modules)})\b", code, re.MULTILINE):
            return modules
    return ()


def run(folder, script):
    # `make test` has fetched the pretrained model, so that no test needs the network.
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    preload = preload_for((folder / script).read_text())
    done = processes.run(script, cwd=folder, env=env, preload=preload)
    assert "KeepstepWarning" not in done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_code_runs_from_top_to_bottom_and_prints_what_the_page_shows(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    printed = run(tmp_path, "page.py").replace(f"{tmp_path}/", "")
    for shown in blocks(page, "output"):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_chart_shows_the_figures_of_the_tables():
    picture, page = (
        (ROOT / "docs/speed.svg").read_text(),
        (ROOT / "docs/performance.md").read_text(),
    )
    assert picture == chart.draw(), "Run python -m benchmarks.chart"
    # Read again here, so that a fault in the drawing cannot hide itself.
    large, many = (row.split("|") for row in re.findall(r"^\| \*\*keepstep\*\* .*", page, re.M)[:2])
    ours = re.findall(r'fill="#0969da"/>\n<text[^>]*>(.*) s<', picture)
    assert ours == [f"{float(c):.2f}" for c in (large[2], large[6], many[2])]
    bars = re.findall(r'width="([0-9.]+)" height="17"[^>]*>\n<text[^>]*>(.*) s<', picture)
    scales = [float(width) / float(label) for width, label in bars[: len(bars) // 3]]
    assert max(scales) < 1.02 * min(scales)


def test_the_overview_has_every_public_name():
    named = set(re.findall(r"`(\w+)[`(.]", (ROOT / "docs/api.md").read_text()))
    assert set(keepstep.__all__) - named == set()


@pytest.mark.slow
def test_the_demo_is_killed_and_ends_on_the_same_bits(tmp_path):
    printed = run(tmp_path, ROOT / "examples/demo.py")
    assert "resumed at step 70: epoch 2, batch 10" in printed
    assert printed.endswith("Equal, bit for bit.\n")


@pytest.mark.slow
def test_fine_tuning_distilgpt2_resumes_with_identical_losses(tmp_path):
    assert run(tmp_path, ROOT / "examples/finetune_gpt2.py").endswith("The losses are identical.\n")


@pytest.mark.slow
def test_distilgpt2_is_materialised_without_a_second_copy(tmp_path):
    printed = run(tmp_path, ROOT / "examples/meta_load.py")
    size, ours, plain, _ = map(int, re.findall(r"(\d+) MiB", printed))
    assert ours < size + 64 < plain
    assert re.search(r"keepstep.* s, tied", printed)


@pytest.mark.slow
def test_lora_on_distilgpt2_writes_its_base_once_and_ends_on_the_same_bits(tmp_path):
    printed = run(tmp_path, ROOT / "examples/finetune_lora.py")
    assert re.findall(r"wrote (\d+) of", printed)[:4] == ["314", "1", "1", "1"]
    assert "Resumed with step 5, and finished at 8\n" in printed
    assert printed.endswith("bit for bit.\n")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "keras", "tensorflow", "lightning", "accelerate"])
def test_each_frameworks_example_is_killed_and_ends_on_the_same_bits(tmp_path, framework):
    printed = run(tmp_path, ROOT / f"examples/resume_{framework}.py")
    assert "SIGKILL at step 33\nResumed with step 31, and finished at 60\n" in printed
    assert printed.endswith("bit for bit.\n")


@pytest.mark.slow
def test_a_job_that_is_killed_on_two_ranks_finishes_on_three(tmp_path):
    printed = run(tmp_path, ROOT / "examples/resume_distributed.py")
    assert "SIGKILL to rank 1 at step 33\n3 ranks begin at step 30, in epoch 1\n" in printed
    assert "two epochs: 639 of 640\nUsed a third time, to pad the last batches: 1\n" in printed


@pytest.mark.slow
def test_a_run_that_diverges_rolls_back_and_finishes(tmp_path):
    first, last = run(tmp_path, ROOT / "examples/rollback.py").splitlines()
    assert re.fullmatch(r"Diverged at step \d+\. Back to \d+, with rate 0.5.", first)
    assert last == "Finished at step 400, with loss 0.01."
