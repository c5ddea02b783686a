"""The training scripts in `scripts/`, and the variants of each that forget one thing.

A script marks what it tracks with a comment at the end of a line:

    scheduler=scheduler,  # tracked: scheduler
    step = ckpt.step  # tracked: step -> step = 0

The variant without `scheduler` deletes each line that has this name. A line with an arrow is
replaced by the code after the arrow. The name is the one that a report should mention: the variable
or attribute as the script spells it, or keepstep's class if the script has no name for the state.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support import processes

FOLDER = Path(__file__).with_name("scripts")
_MARKER = re.compile(r"^( *).*  # tracked: (\S+)(?: -> (.+))?$", re.MULTILINE)

# Most of a job's time would go to imports, including those that libraries make on first use.
_TORCH = (*processes.TORCH, *processes.KEEPSTEP, "keepstep.adapters.torch", "tqdm")
PYTORCH = (*_TORCH, "torch.distributed.run")
LIBRARIES = (
    *_TORCH,
    "opacus",
    "ignite.engine",
    "litdata",
    "stable_baselines3",
    "torchrl.objectives",
)
TRAINERS = (
    *_TORCH,
    "diffusers.training_utils",
    "sentence_transformers",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "keepstep.integrations.transformers",
    "keepstep.integrations.lightning",
    "lightning",
)
JAX = (*processes.JAX, *processes.KEEPSTEP, "flax.linen", "flax.nnx", "flax.training.train_state")
TENSORFLOW = ("tensorflow", "keras", *processes.KEEPSTEP, "keepstep.integrations.keras")

# Methods that are called once for each step.
MANAGER = "keepstep:CheckpointManager.save"
TRANSFORMERS = "transformers.trainer_callback:CallbackHandler.on_step_begin"
LIGHTNING = "lightning.pytorch.strategies:Strategy.on_train_batch_start"
KERAS = "keras.callbacks:History.on_train_batch_begin"


@dataclass(frozen=True)
class Script:
    name: str
    preload: tuple[str, ...]
    step_method: str = MANAGER
    # Most scripts save at every fifth step, so this is four steps after their third checkpoint.
    killed_after: int = 19
    ranks: int = 1
    # Removals that lose nothing, since an optimizer saves parameters that are in no tracked module.
    saved_anyway: frozenset[str] = frozenset()

    @property
    def path(self):
        return FOLDER / f"{self.name}.py"

    @property
    def removals(self):
        """The names of the things that the script tracks, in the order of their first lines."""
        return list(dict.fromkeys(line[2] for line in _MARKER.finditer(self.path.read_text())))

    def source(self, without=None):
        """The script's text, without one of its `removals`. Line numbers stay the same."""

        def edit(line):
            indent, name, replacement = line.groups()
            if name != without:
                return line[0]
            return indent + replacement if replacement else ""

        return _MARKER.sub(edit, self.path.read_text())


SCRIPTS = [
    Script("pytorch_loop", PYTORCH, saved_anyway=frozenset({"model", "RandomState"})),
    Script("trainer_class", PYTORCH),
    Script("nanogpt", PYTORCH, saved_anyway=frozenset({"RandomState"})),
    Script("dcgan", PYTORCH, saved_anyway=frozenset({"netD"})),
    Script("swa", PYTORCH),
    Script("compiled_float16", PYTORCH),
    Script("ddp", PYTORCH, ranks=2),
    Script("opacus_dp", LIBRARIES),
    Script("ignite_engine", LIBRARIES),
    Script("litdata_stream", LIBRARIES),
    Script("cleanrl_dqn", LIBRARIES, killed_after=38),
    Script("policy_gradient", LIBRARIES),
    Script("sb3_ppo", LIBRARIES),
    Script("sb3_sac", LIBRARIES),
    Script("torchrl_dqn", LIBRARIES),
    Script("accelerate_diffusion", TRAINERS),
    Script("sentence_embeddings", TRAINERS, TRANSFORMERS, saved_anyway=frozenset({"train_loss"})),
    Script("trl_dpo", TRAINERS, TRANSFORMERS),
    Script("trl_grpo", TRAINERS, TRANSFORMERS),
    Script("trl_grpo_reuse", TRAINERS, TRANSFORMERS),
    Script("lightning_fit", TRAINERS, LIGHTNING),
    Script("keras_fit", TENSORFLOW, KERAS),
    Script("tensorflow_tape", TENSORFLOW),
    Script("flax_linen", JAX),
    Script("flax_nnx", JAX),
]
