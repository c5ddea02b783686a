"""Fine-tune distilgpt2 with LoRA through `KeepstepTrainer`, get killed, and resume.

It needs `peft`, and 1 GB of disk. The text is Python's own language reference.
"""

from pydoc_data.topics import topics

import peft
import transformers
from kill_and_resume import prove

from keepstep.integrations.transformers import KeepstepTrainer

MODEL, LENGTH = "distilbert/distilgpt2", 32


def report(save):
    print(
        f"Step {save.step}: wrote {save.bytes_written >> 20} of {save.bytes >> 20} MiB", flush=True
    )


def train(folder, tick):
    class Count(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tick(state.global_step)

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(topics["assignment"], max_length=16 * LENGTH, truncation=True)["input_ids"]
    rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens), LENGTH)]
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
    )
    args = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        save_steps=2,
        save_total_limit=2,
        disable_tqdm=True,
    )
    trainer = KeepstepTrainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[Count()],
        checkpointing={"on_save": report},
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model(f"{folder}/adapter")
    return [tensor.cpu() for tensor in peft.load_peft_weights(f"{folder}/adapter").values()]


if __name__ == "__main__":
    prove(train, kill_at=5)
