"""What the resume check and `keepstep check` need to know about `fit` and its callbacks."""

import os
from typing import Any

from keepstep.integrations.common import check_command
from keepstep.integrations.common.callbacks import is_stock
from keepstep.integrations.common.resume_checks import TrainerFacts, Unsaved
from keepstep.integrations.keras.progress import Progress

# A thread that prefetches data may draw from the global RNGs at any time, and logs may have times.
_IGNORED = ("fit/generators", "fit/generators_at_start", "fit/epoch_start", "fit/logs")
# For each of Keras's callbacks that write files, the attribute that says where.
_OUTPUTS = {"ModelCheckpoint": "filepath", "CSVLogger": "filename", "TensorBoard": "log_dir"}


def facts_of(fit: Progress) -> TrainerFacts:
    """Return what the resume check must know about a `fit`."""

    def own_objects() -> list[object]:
        return [*fit.stateful().values(), *filter(is_stock, fit.other_callbacks)]

    return TrainerFacts(_IGNORED, own_objects, _advice)


def redirect_output(callbacks: list[Any], model: object) -> None:
    """Make Keras's own callbacks write to the scratch folder of `keepstep check`."""
    for callback in callbacks:
        for name in filter(None, (_OUTPUTS.get(cls.__name__) for cls in type(callback).__mro__)):
            if path := getattr(callback, name, None):
                file = os.path.basename(os.fspath(path)) or name
                setattr(callback, name, os.path.join(check_command.new_folder(), file))
                callback.set_model(model)  # `TensorBoard` derives its folders there.


def _advice(lost: Unsaved) -> str:
    if lost.kind == "attribute" and lost.key.startswith("model/"):
        return "Keep it in a variable of its layer, made with add_weight(trainable=False)."
    return "Return it from a callback's state_dict, and set it in that callback's load_state_dict."
