"""A run with each of Trainer's callbacks, and with trainers and optimizers of other libraries."""

import copy
import os

import transformers

from keepstep.integrations.transformers import KeepstepMixin
from tests.trainers.with_trainer import arguments, build, outcome

# The steps before which a run is killed. An epoch has 4.
KILLS = (5, 6)
_SERVICE = "It only sends logs to a service whose client is not among the test dependencies."
EXEMPT = {
    **dict.fromkeys(("AzureMLCallback", "ClearMLCallback", "CodeCarbonCallback"), _SERVICE),
    **dict.fromkeys(("CometCallback", "DVCLiveCallback", "DagsHubCallback"), _SERVICE),
    **dict.fromkeys(("FlyteCallback", "KubeflowCallback", "NeptuneCallback"), _SERVICE),
    **dict.fromkeys(("SwanLabCallback", "TrackioCallback"), _SERVICE),
    "CallbackHandler": "It only calls the others.",
    "JITCheckpointCallback": "enable_jit_checkpoint is refused, and signals= takes its place.",
}


def stock_callbacks():
    import transformers.integrations.integration_utils
    import transformers.trainer_jit_checkpoint
    import transformers.utils.notebook

    found = [transformers.TrainerCallback]
    for cls in found:
        found += cls.__subclasses__()
    return {cls.__name__ for cls in found[1:] if cls.__module__.startswith("transformers.")}


def adding(make, **changes):
    def case(folder, seed):
        trainer = build(folder, seed=seed, **{"num_train_epochs": 3} | changes)
        trainer.add_callback(make())
        return trainer, list

    return case


def using(**changes):
    return lambda folder, seed: (build(folder, seed=seed, num_train_epochs=3, **changes), list)


def notebook_bar():
    from transformers.utils.notebook import NotebookProgressCallback

    return NotebookProgressCallback()


def with_mlflow(folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder.parent}/mlflow.db"
    return using(report_to="mlflow")(folder, seed)


def mixed(cls):
    return type("Trainer", (KeepstepMixin, cls), {})


def language_model(seed):
    transformers.set_seed(seed)
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    config = transformers.GPT2Config(
        vocab_size=3, n_positions=16, n_embd=4, n_layer=1, n_head=1, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config), tokenizer


OF_TRL = {"max_steps": 8, "gradient_accumulation_steps": 1, "bf16": False}
WORDS = ["a", "b", "ab", "ba", "aa", "bb", "aab", "abb"]


def dpo(folder, seed, **more):
    import trl
    from datasets import Dataset

    model, tokenizer = language_model(seed)
    args = arguments(folder, trl.DPOConfig, sync_ref_model=True, ref_model_sync_steps=2, **OF_TRL)
    pairs = Dataset.from_list([{"prompt": w, "chosen": "ab", "rejected": "bb"} for w in WORDS])
    options = {"args": args, "train_dataset": pairs, "processing_class": tokenizer, **more}
    trainer = mixed(trl.DPOTrainer)(model, copy.deepcopy(model), **options)
    return trainer, trainer.ref_model.state_dict


def reward(completions, **_):
    return [float(text.count("a")) for text in completions]


def online(kind, checkpointing=None, **changes):
    def case(folder, seed):
        import trl
        from datasets import Dataset

        model, tokenizer = language_model(seed)
        sizes = {"num_generations": 2, "max_completion_length": 3, "num_iterations": 2}
        args = arguments(folder, getattr(trl, f"{kind}Config"), **OF_TRL | sizes | changes)
        prompts = Dataset.from_dict({"prompt": WORDS[:2]})
        cls, options = mixed(getattr(trl, f"{kind}Trainer")), {"checkpointing": checkpointing}
        return cls(model, reward, args, prompts, processing_class=tokenizer, **options), list

    return case


def sentence_embeddings(folder, seed):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    transformers.set_seed(seed)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    bert = transformers.BertModel(
        transformers.BertConfig(vocab_size=7, intermediate_size=4, **sizes)
    )
    tokenizer.save_pretrained(folder / "bert"), bert.save_pretrained(folder / "bert")
    model = library.SentenceTransformer(str(folder / "bert"), device="cpu")
    data = Dataset.from_dict({"one": ["a", "b"] * 4, "two": ["a b"] * 8, "label": [0, 1] * 4})
    cls = library.SentenceTransformerTrainingArguments
    args = arguments(folder / "run", cls, gradient_accumulation_steps=1)
    loss = losses.SoftmaxLoss(model, 4, num_labels=2)
    options = {"model": model, "args": args, "train_dataset": data, "loss": loss}
    return mixed(library.SentenceTransformerTrainer)(**options), loss.state_dict


def galore(optim):
    low_rank = {"optim_target_modules": ["layers.0"], "optim_args": "rank=2,update_proj_gap=3"}
    return using(optim=optim, gradient_accumulation_steps=1, **low_rank)


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
CALLBACKS = {
    "DefaultFlowCallback": using(**EVALUATING),
    "EarlyStoppingCallback": adding(
        lambda: transformers.EarlyStoppingCallback(8, 99), load_best_model_at_end=True, **EVALUATING
    ),
    "MLflowCallback": with_mlflow,
    "NotebookProgressCallback": adding(notebook_bar, **EVALUATING),
    "PrinterCallback": adding(transformers.PrinterCallback),
    "ProgressCallback": using(disable_tqdm=False),
    "TensorBoardCallback": using(report_to="tensorboard"),
    "WandbCallback": using(report_to="wandb"),
}
CASES = CALLBACKS | {
    'optim="galore_adamw"': galore("galore_adamw"),
    'optim="galore_adamw_layerwise"': galore("galore_adamw_layerwise"),
    "SentenceTransformerTrainer with SoftmaxLoss": sentence_embeddings,
    "DPOTrainer with sync_ref_model": dpo,
    "GRPOTrainer with num_iterations=2": online("GRPO"),
    "RLOOTrainer with num_iterations=2": online("RLOO", beta=0.0),
}


class BeforeStep(transformers.TrainerCallback):
    def __init__(self, call):
        self.call = call

    def on_step_begin(self, args, state, control, **_):
        self.call(state.global_step)


def train_case(case, folder, seed, before_batch):
    trainer, more = case(folder, seed)
    trainer.add_callback(BeforeStep(before_batch))
    trainer.train(resume_from_checkpoint=True)
    return outcome(trainer), more()


def train(name, folder, seed, before_batch):
    return train_case(CASES[name], folder, seed, before_batch)
