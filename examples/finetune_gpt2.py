"""Fine-tune distilgpt2, stop, resume in a new process, and get identical losses.

It needs `transformers`, and 2 GB of disk. The text is Python's own language reference.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

MODEL, STEPS, STOP_AT, LENGTH = "distilbert/distilgpt2", 6, 3, 32


def train(folder, until):
    import torch
    import transformers

    import keepstep

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokens = tokenizer(topics["assignment"], max_length=32 * LENGTH, truncation=True)["input_ids"]
    loader = torch.utils.data.DataLoader(torch.tensor(tokens).view(-1, LENGTH), 2, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)

    ckpt = keepstep.Checkpoint(
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        data=keepstep.ResumableLoader(loader),
        rng=keepstep.RandomState(),
        losses=[],
    )
    manager = keepstep.CheckpointManager(ckpt, folder, max_to_keep=1)
    resumed = manager.restore_or_initialize()
    assert model.lm_head.weight is model.transformer.wte.weight  # The embeddings are still tied.
    for batch in ckpt.data:
        optimizer.zero_grad()
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        scheduler.step()
        ckpt.losses.append(loss.item())
        if len(ckpt.losses) == until:
            break
    if until < STEPS:
        manager.save(until)
    return resumed, ckpt.losses


def in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *args).result()


def main():
    with tempfile.TemporaryDirectory() as root:
        _, unbroken = in_new_process(f"{root}/unbroken", STEPS)
        in_new_process(f"{root}/stopped", STOP_AT)
        resumed_from, resumed = in_new_process(f"{root}/stopped", STEPS)
    print(f"step  {'unbroken':20}  resumed after step {STOP_AT}")
    for step, (a, b) in enumerate(zip(unbroken, resumed, strict=True), 1):
        print(f"{step:4}  {a!r:20}  {b!r}")
    if not resumed_from or resumed != unbroken:
        sys.exit("The runs differ.")
    print("The losses are identical.")


if __name__ == "__main__":
    main()
