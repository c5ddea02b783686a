"""A loop under accelerate that has become resumable by a change of two lines."""

import accelerate

import keepstep
from tests.trainers.sharding import whole_weights
from tests.trainers.with_accelerate import Count, prepare

# The batches before which a run is killed. An epoch has 7, and a step has 3.
KILLS = (9, 11)
CASES = {"Run(accelerator=...)": False, "register_save_state_pre_hook": True}


def train(name, folder, seed, before_batch):
    accelerate.utils.set_seed(seed)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer, scheduler, loader = prepare(accelerator)
    accelerator.register_for_checkpointing(count := Count())
    if CASES[name]:
        accelerator.register_save_state_pre_hook(lambda models, weights, folder: None)
        accelerator.register_load_state_pre_hook(lambda models, folder: None)
    saves = {"when": keepstep.policies.EverySteps(2), "blocking": True}
    run = keepstep.Run(folder, checkpointing=saves, accelerator=accelerator)
    for _ in range(3):
        for batch in run.batches(loader):
            before_batch(run.step)
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            count.steps += accelerator.sync_gradients
    return whole_weights(accelerator.unwrap_model(model)), scheduler.get_last_lr(), count.steps
