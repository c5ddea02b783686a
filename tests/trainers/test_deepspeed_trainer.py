"""`KeepstepTrainer` under DeepSpeed. `test_kills.py` has the exact resumes."""

import warnings

import pytest
import torch.distributed as dist
import transformers

import keepstep
from keepstep.integrations.transformers import KeepstepTrainer
from tests.support import codes, engines
from tests.support.compare import assert_same, bits
from tests.support.ranks import on_ranks
from tests.trainers import with_trainer
from tests.trainers.sharding import whole_weights

PRELOAD = (*engines.PRELOAD, "transformers.trainer")


def _job(rank, folder, stage, stop=None, cls=KeepstepTrainer):
    """Train until step `stop`, or else resume. Return the first and the last weights."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", keepstep.KeepstepWarning)
    codes.ignore("world-size-changed|data-position")
    how = with_trainer.with_deepspeed(stage) | {"data": lambda: with_trainer.Samples(24, False)}
    if stop is not None:
        return weights_of(with_trainer.killed(folder, stop, cls, **how)), None
    trainer, seen = with_trainer.build(folder, cls, **how), []

    class First(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.append(weights_of(trainer))

    trainer.add_callback(First())
    assert trainer.args.world_size == dist.get_world_size()
    trainer.train(resume_from_checkpoint=True)
    return seen[0], weights_of(trainer)


def weights_of(trainer):
    return repr(bits(whole_weights(trainer.model)))


@pytest.mark.parametrize(("first", "second"), [(3, 3), (2, 3)])
def test_a_run_goes_from_two_ranks_to_three(first, second, run):
    saved = on_ranks(2, _job, run, first, 3, preload=PRELOAD)[0][0]
    resumed = on_ranks(3, _job, run, second, preload=PRELOAD)
    assert [start for start, _ in resumed] == [saved] * 3
    last = keepstep.load(run, rank=0)
    assert last["deepspeed"]["global_steps"] == last["trainer"]["global_step"] > 3


def test_it_resumes_what_a_plain_trainer_has_saved(tmp_path):
    expected = on_ranks(2, _job, tmp_path / "unbroken", 3, preload=PRELOAD)[0][1]
    on_ranks(2, _job, tmp_path / "run", 3, 2, transformers.Trainer, preload=PRELOAD)
    assert_same(on_ranks(2, _job, tmp_path / "run", 3, preload=PRELOAD)[0][1], expected)
