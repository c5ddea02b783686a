"""`KeepstepTrainer`, and `KeepstepMixin` for other subclasses of `Trainer`."""

from collections.abc import Mapping
from typing import Any

from keepstep.integrations.transformers import arguments, checking, private
from keepstep.runtime.errors import require

transformers = require("transformers", "transformers")


class KeepstepMixin(private.Hooks):
    """Adds `KeepstepTrainer`'s behaviour to any subclass of `Trainer`. List it as the first base.

    Examples:
        >>> import transformers
        >>> from keepstep.integrations.transformers import KeepstepMixin
        >>> class Trainer(KeepstepMixin, transformers.Seq2SeqTrainer):
        ...     pass
    """

    def __init__(
        self, *args: object, checkpointing: Mapping[str, Any] | None = None, **kwargs: object
    ) -> None:
        private.check()
        self.checkpointing = arguments.Checkpointing.of(checkpointing or {})
        self.tracked: dict[str, object] = {}
        # Refuse unsupported arguments before `Trainer` sets up a signal handler.
        for value in (*args, *kwargs.values()):
            if isinstance(value, transformers.TrainingArguments):
                arguments.refuse_unsupported(value)
                checking.redirect_output(value)
        super().__init__(*args, **kwargs)


class KeepstepTrainer(KeepstepMixin, transformers.Trainer):  # type: ignore[misc,name-defined]
    """A `Trainer` whose checkpoints survive a kill, and whose runs resume bit for bit.

    It takes `Trainer`'s arguments, with the same meanings. `resume_from_checkpoint=True` resumes
    from the newest checkpoint that verifies, which may be one that a plain `Trainer` has written.
    If the run is new, training starts from scratch.

    Args:
        checkpointing: Keywords of `CheckpointManager`, such as `blocking`, `incremental`, `signals`
            and `when`, and of its `restore_or_initialize`, such as `keep_live`. The warning codes
            in `harmless` also apply to the trainer's own warnings.

    Attributes:
        tracked: More objects to save and restore, by name. Add them before `train`.
        checkpoint_manager: The manager of the last call to `train`.

    Raises:
        UnsupportedError: An argument cannot be honoured, such as `save_on_each_node`.

    Examples:
        >>> import transformers
        >>> from keepstep.integrations.transformers import KeepstepTrainer
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (16, 4))]
        >>> args = transformers.TrainingArguments("runs/a", max_steps=2, use_cpu=True)
        >>> trainer = KeepstepTrainer(model, args, train_dataset=data)
        >>> output = trainer.train(resume_from_checkpoint=True)
        {'train_runtime': ...}
        >>> trainer.checkpoint_manager.checkpoints
        ['.../runs/a/checkpoint-2']
    """
