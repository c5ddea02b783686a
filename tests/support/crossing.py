"""Checkpoints pass between two environments: `python -m tests.support.crossing FOLDER [OTHER]`.

Each specimen is trained and saved into FOLDER. Then those in OTHER are resumed.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import keepstep
from tests.specimens import CATALOGUE, Run, of_jax, of_keras, of_tensorflow, of_torch, specimen  # noqa: F401
from tests.support.versions import has

# Flax has moved a dropout's stream. This is the `rename` that keepstep's error suggests.
STREAMS = "model/dropout/rngs", "model/dropout/rngs/default"
OWN_STREAM, OTHER_STREAM = STREAMS if has("flax", "0.11") else STREAMS[::-1]


@specimen
def torch_adamw(seed, width):
    """AdamW derives from Adam only in the newer PyTorch."""
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, width)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, _):
        optimizer.zero_grad()
        model(torch.from_numpy(x)).square().mean().backward()
        optimizer.step()

    return Run(keepstep.Checkpoint(model=model, optimizer=optimizer), step, model.parameters)


def resume(make, saved, scratch):
    is_nnx = make is of_jax.flax_nnx
    run, rename = make(1, 4), {OWN_STREAM: OTHER_STREAM} if is_nnx else None
    for _ in ("before it is built", "after it has trained"):
        status = run.ckpt.restore(saved, rename=rename).expect_partial()
        run.ckpt.write(scratch)
        run.train(2, 3)
        # The optimizer of Flax 0.10 holds the model too.
        assert [path for path in status.pending if not path.startswith("optimizer/model/")] == []
        status.assert_existing_objects_matched().close()
    with keepstep.load_checkpoint(saved) as theirs, keepstep.load_checkpoint(scratch) as ours:
        keys = ours.keys()
        assert len(keys) == len(theirs.keys())
        for key in keys:
            expected = theirs.get_tensor(key.replace(OWN_STREAM, OTHER_STREAM))
            np.testing.assert_array_equal(ours.get_tensor(key), expected, key, strict=True)


def main(own, other=None):
    warnings.simplefilter("error", keepstep.KeepstepWarning)
    for name, make in CATALOGUE.items():
        if not Path(own, name).exists():
            make(0, 4).train(0, 2).ckpt.write(Path(own, name))
        if other is not None:
            resume(make, Path(other, name), Path(own, "again"))
            print(f"{name} from {other} resumes", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
