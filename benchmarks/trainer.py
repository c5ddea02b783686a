"""What each save costs a run under Hugging Face's Trainer, with its checkpoints and with ours."""

import os
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks import timing
from benchmarks.tables import table

STEPS = 6  # In a stretch. That is long enough for a background save to end.


def cost(_, folder, rounds):
    import peft
    import transformers

    from keepstep.integrations.transformers import KeepstepTrainer

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # As on a host that drives an accelerator, which has cores to spare.

    def full():
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))

    def lora():
        return peft.get_peft_model(full(), peft.LoraConfig(r=8, fan_in_fan_out=True))

    contenders = {
        "`Trainer`": (transformers.Trainer, {}),
        "**keepstep**": (KeepstepTrainer, {}),
        "**keepstep, background**": (KeepstepTrainer, {"checkpointing": {"blocking": False}}),
    }
    for title, make in (("Full fine-tune", full), ("LoRA", lora)):
        rows = []
        for name, (cls, keywords) in contenders.items():
            timing.empty(folder)
            rows.append([name, *_measure(cls, make(), keywords, folder, rounds)])
        print(table([title, "held", "lost", "first save, MiB", "later saves, MiB"], rows))


def _measure(cls, model, keywords, folder, rounds):
    """Stretches that begin with a save take turns with stretches that have none."""
    import transformers

    marks, held, written = [], [], []

    class Timed(cls):
        def _save_checkpoint(self, *args, **kwargs):
            began = time.perf_counter()
            super()._save_checkpoint(*args, **kwargs)
            held.append(time.perf_counter() - began)

    class Stretches(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            stretch, within = divmod(state.global_step, STEPS)
            control.should_save = not within and stretch % 2 == 1 and state.global_step < last
            if not within:
                marks.append(time.perf_counter())
                written.append(_new_mib(folder, seen))

    seen, last = set(), STEPS * (2 * rounds + 3)
    tokens = torch.randint(50_000, (last, 32))
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=last,
        save_strategy="no",
        save_total_limit=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Timed(model, args, train_dataset=data, callbacks=[Stretches()], **keywords)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    stretches = [end - start for start, end in pairwise(marks)]
    lost = [saving - plain for saving, plain in zip(stretches[::2], stretches[1::2], strict=True)]
    first, *later = (sum(written[at : at + 2]) for at in range(1, len(written) - 1, 2))
    return median(held[1:]), median(lost[1:]), round(first, 1), round(median(later), 1)


def _new_mib(folder, seen):
    """The size of the files that have not been seen before. A hard link is not a new file."""
    stats = [os.stat(path) for path in Path(folder).rglob("*") if path.is_file()]
    new = {(one.st_ino, one.st_mtime_ns): one.st_size for one in stats}
    total = sum(size for identity, size in new.items() if identity not in seen)
    seen.update(new)
    return total / 2**20
