"""Load distilgpt2 into a model built on the meta device, and compare the peak memory.

It needs `transformers`, and Linux for the measurement. Each way runs in a new process.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel

import keepstep

MODEL = "distilbert/distilgpt2"


def with_keepstep(config, folder):
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    keepstep.Checkpoint(model=model).restore(f"{folder}/ckpt").assert_consumed()
    return model


def with_torch_load(config, folder):
    model = GPT2LMHeadModel(config)
    model.load_state_dict(torch.load(f"{folder}/model.pt"))
    return model


def with_torch_assign(config, folder):
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    model.load_state_dict(torch.load(f"{folder}/model.pt"), assign=True)
    return model


WAYS = {
    "keepstep, meta device": with_keepstep,
    "torch.load": with_torch_load,
    "torch.load, meta device, assign=True": with_torch_assign,
}


def mib(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) >> 10


def logits(model):
    return model.eval()(torch.arange(8)[None]).logits[0, -1, :99].tolist()


def measure(name, folder):
    config = GPT2Config.from_pretrained(MODEL)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, began = mib("VmRSS"), time.perf_counter()
    model = WAYS[name](config, folder)
    seconds, peak = time.perf_counter() - began, mib("VmHWM") - before
    return peak, seconds, model.lm_head.weight is model.transformer.wte.weight, logits(model)


def main():
    transformers.logging.disable_progress_bar()
    original = GPT2LMHeadModel.from_pretrained(MODEL)
    print(f"The weights take {sum(p.nbytes for p in original.parameters()) >> 20} MiB.")
    with tempfile.TemporaryDirectory() as folder:
        keepstep.Checkpoint(model=original).write(f"{folder}/ckpt")
        torch.save(original.state_dict(), f"{folder}/model.pt")
        for name in WAYS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak, seconds, tied, found = pool.submit(measure, name, folder).result()
            print(f"{name:38} peak {peak} MiB, {seconds:.2f} s, {'tied' if tied else 'untied'}")
            if not torch.allclose(torch.tensor(found), torch.tensor(logits(original))):
                sys.exit("The model's output is wrong.")


if __name__ == "__main__":
    main()
