"""A `Run` in a real Jupyter kernel, whose cells are interrupted and run again."""

import pytest
from jupyter_client.manager import KernelManager

pytestmark = pytest.mark.slow

BUILD = """
import time, numpy as np, keepstep
np.random.seed(0)
data, slow_step = np.random.rand(5, 2), None
"""
RUN = "run = keepstep.Run(folder, weights=np.ones(2), rate=1.0)"
LOOP = """
for epoch in run.epochs(3):
    run.rate /= 2
    for batch in run.batches(data[np.random.permutation(5)]):
        run.weights -= run.rate * batch
        if run.step == slow_step:
            slow_step = None
            print("in a step", flush=True)
            while not run.manager.preempted or is_stuck:
                time.sleep(0.01)
        run.weights *= np.random.rand()
"""
RESULT = "print(run.step, run.weights.tobytes().hex())"


class Notebook:
    def __init__(self, client, kernel):
        self.client, self.kernel = client, kernel

    def run(self, cell, interrupts=0):
        """Run a cell, and return its output: texts, HTML, and the names of exceptions."""
        outputs = []

        def on_output(message):
            content = message["content"]
            shown = content.get("data", {}).get("text/html")
            outputs.append(content.get("text") or content.get("ename") or shown or "")
            if any(cue in outputs[-1] for cue in ("in a step", "Ctrl-C again")[:interrupts]):
                self.kernel.interrupt_kernel()

        self.client.execute_interactive(
            cell, output_hook=on_output, timeout=120, stop_on_error=False
        )
        assert "Warning" not in "".join(outputs)
        return "".join(outputs)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernel = KernelManager(ip="127.0.0.1", connection_file=str(folder / "connection.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        kernel.start_kernel(cwd=folder)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield Notebook(client, kernel)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def unbroken(notebook):
    return notebook.run("\n".join(["folder = 'unbroken'", BUILD, RUN, LOOP, RESULT]))


@pytest.mark.parametrize("interrupts", [1, 2])
@pytest.mark.parametrize(
    "again", [[LOOP], [RUN, LOOP], [BUILD + RUN + LOOP]], ids=["loop", "run", "all"]
)
def test_cells_are_interrupted_and_run_again(notebook, unbroken, tmp_path, interrupts, again):
    for cell in (f"folder, is_stuck = {str(tmp_path)!r}, {interrupts == 2}", BUILD, RUN):
        assert notebook.run(cell) == ""
    assert notebook.run("slow_step = 7" + LOOP, interrupts).endswith("KeyboardInterrupt")
    for _ in range(2):
        for cell in again:
            assert "Error" not in notebook.run(cell)
        assert notebook.run(RESULT) == unbroken
    notebook.run(LOOP.replace("epochs(3)", "epochs(4)"))
    assert notebook.run(RESULT).startswith("20 ")


def test_an_edit_between_an_interrupt_and_the_next_loop_is_kept(notebook, tmp_path):
    notebook.run(f"folder, is_stuck = {str(tmp_path)!r}, False" + BUILD + RUN)
    notebook.run("slow_step = 7" + LOOP, interrupts=1)
    notebook.run("run.rate = 64.0")
    assert notebook.run(LOOP + "print(run.rate)") == "32.0\n"


def test_a_run_displays_what_it_tracks(notebook):
    table = notebook.run(BUILD + "keepstep.Run('shown', **{'<b>': np.ones(4)})")
    assert "&lt;b&gt;" in table
    assert "32 B" in table
