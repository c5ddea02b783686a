"""The folders of transformers, PEFT and their trainers, with `from_pretrained` as the reference."""

import os

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers

import keepstep
from tests.support import files
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same

FOLDER = keepstep.CheckpointOptions("huggingface", max_shard_bytes=4000)
SMALL = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WORDS = {**SMALL, "vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "GPT2LMHeadModel": {**WORDS, "n_positions": 8},
    "LlamaForCausalLM": {**WORDS, "tie_word_embeddings": True},
    "MixtralForCausalLM": {**WORDS, "num_key_value_heads": 2, "num_local_experts": 3},
    "ViTForImageClassification": {**SMALL, "image_size": 4, "patch_size": 2},
    "BertForMaskedLM": {**WORDS, "max_position_embeddings": 8},
    "T5ForConditionalGeneration": {
        "d_model": 8,
        "d_ff": 8,
        "d_kv": 4,
        "num_layers": 1,
        "vocab_size": 9,
    },
}


def build(name="LlamaForCausalLM"):
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**MODELS[name]))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def same_weights(found, expected):
    assert_same(*(sorted(model.state_dict().items()) for model in (found, expected)))


def on_disk(folder):
    shards = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return sorted(item for shard in shards for item in shard.items())


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_restores_into_the_module(name, path):
    saved, bare, named = build(name), build(name), build(name)
    saved.save_pretrained(path, max_shard_size="4KB")
    keepstep.Checkpoint(bare).restore(path).assert_consumed()
    keepstep.Checkpoint(model=named).restore(path).assert_consumed()
    same_weights(bare, saved)
    same_weights(named, saved)
    keepstep.Checkpoint(base := build(name).base_model).restore(path).expect_partial()
    same_weights(base, saved.base_model)


@pytest.mark.parametrize("way", ["save", "convert"])
@pytest.mark.parametrize("name", MODELS)
def test_a_written_folder_is_what_save_pretrained_writes(name, way, path, tmp_path):
    model = build(name)
    if way == "save":
        keepstep.save(path, model, options=FOLDER)
    else:
        keepstep.Checkpoint(model=model, step=3).write(tmp_path / "run")
        done = as_json("convert", tmp_path / "run", path, "--format", "huggingface")
        assert done["left_out"] == ["step"]
    model.save_pretrained(tmp_path / "theirs")
    assert_same(on_disk(path), on_disk(tmp_path / "theirs"))
    loaded, report = type(model).from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    same_weights(loaded, model)
    assert loaded.config.architectures == [name]


def test_writing_again_leaves_only_the_new_weights_in_the_dtype_that_they_have(path):
    path.mkdir()
    (path / "tokenizer.json").write_text("{}")
    for options in (FOLDER, FOLDER, keepstep.CheckpointOptions("huggingface"), FOLDER):
        keepstep.save(path, model := build().bfloat16(), options=options)
        same_weights(type(model).from_pretrained(path), model)
        assert len(on_disk(path)) == len(list(model.parameters()))
    assert (path / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("name", "obsolete"),
    [
        ("GPT2LMHeadModel", "transformer.h.0.attn.bias"),
        ("BertForMaskedLM", "bert.embeddings.position_ids"),
        ("LlamaForCausalLM", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_only_the_keys_that_from_pretrained_passes_over_are_not_pending(name, obsolete, path):
    build(name).save_pretrained(path)
    weights = safetensors.torch.load((file := path / "model.safetensors").read_bytes())
    safetensors.torch.save_file(weights | {obsolete: torch.ones(2), "other": torch.ones(2)}, file)
    live = build(name)
    _, told = type(live).from_pretrained(path, output_loading_info=True)
    assert keepstep.Checkpoint(live).restore(path).pending == list(told["unexpected_keys"])


def test_what_is_no_single_model_is_refused(path):
    for tree, cause in (
        (torch.nn.Linear(1, 1), "there is none"),
        ({"a": build(), "b": build()}, "several"),
        ({"model": build(), "step": 1}, "cannot hold step"),
    ):
        with pytest.raises(keepstep.UnsupportedError, match=cause):
            keepstep.save(path, tree, options=FOLDER)
    assert not path.exists()


def with_lora(base, **more):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **more)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)


@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["norm"]}, {"use_dora": True}], ids=str)
def test_adapters_are_written_alone_and_read_onto_their_base(more, path, tmp_path):
    build().save_pretrained(base := tmp_path / "base")
    saved, live = with_lora(base, **more), with_lora(base, **more)
    for parameter in filter(lambda p: p.requires_grad, saved.parameters()):
        torch.nn.init.normal_(parameter)
    keepstep.save(path, saved, options=FOLDER)
    saved.save_pretrained(tmp_path / "theirs")
    assert_same(on_disk(path), on_disk(tmp_path / "theirs"))
    same_weights(peft.AutoPeftModel.from_pretrained(path), saved)
    keepstep.Checkpoint(model=live).restore(tmp_path / "theirs").assert_consumed()
    same_weights(live, saved)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_vocabulary_that_has_grown_goes_with_its_adapter(path, tmp_path):
    build().save_pretrained(tmp_path / "base")
    (saved := with_lora(tmp_path / "base")).resize_token_embeddings(24)
    keepstep.save(path, saved, options=FOLDER)
    (
        base := transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    ).resize_token_embeddings(24)
    same_weights(peft.PeftModel.from_pretrained(base, path), saved)
    saved.add_adapter("other", saved.peft_config["default"])
    keepstep.save(tmp_path / "own format", saved)
    with pytest.raises(keepstep.UnsupportedError, match="several adapters"):
        keepstep.save(path, saved, options=FOLDER)


def objects():
    optimizer = torch.optim.AdamW((model := build()).parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))


def train(model, optimizer, scheduler):
    words = torch.arange(6).view(1, 6)
    optimizer.zero_grad()
    model(words, labels=words).loss.backward()
    optimizer.step()
    scheduler.step()


def by_trainer(run, model, optimizer, scheduler):
    arguments = transformers.TrainingArguments(
        run, max_steps=2, save_steps=1, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, scheduler)
    ).train()
    return run / "checkpoint-2"


def by_accelerate(run, model, optimizer, scheduler):
    train(*(accelerator := accelerate.Accelerator(cpu=True)).prepare(model, optimizer, scheduler))
    return accelerator.save_state(run / "step_2")


@pytest.fixture(params=[by_trainer, by_accelerate])
def trained(request, run):
    yield (saved := objects()), request.param(run, *saved)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_manager_resumes_from_all_parts_of_a_trainers_folder(trained, run):
    (saved, folder), live = trained, objects()
    ckpt = keepstep.Checkpoint(**dict(zip(("model", "optimizer", "scheduler"), live, strict=True)))
    manager = keepstep.CheckpointManager(ckpt, run)
    assert manager.restore_or_initialize() == str(folder)
    manager.restore_status.expect_partial()
    train(*live)
    train(*saved)
    same_weights(live[0], saved[0])


def test_each_part_can_be_loaded_and_every_file_is_checked_or_named(trained):
    (_, optimizer, _), folder = trained
    assert "model.norm.weight" in keepstep.load(folder)
    assert {"model", "optimizer", "scheduler"} < keepstep.load(folder, select=".").keys()
    slots = keepstep.load(folder, select="optimizer/state", framework="torch")
    assert_same(slots, optimizer.state_dict()["state"])
    with keepstep.load_checkpoint(folder) as reader:
        assert_same(reader.get_tensor("model/norm/weight"), reader.get_tensor("model.norm.weight"))
        assert any(key.startswith("optimizer/") for key in reader.keys())  # noqa: SIM118
    (folder / "notes.txt").write_text("mine")
    [row] = as_json("verify", folder)["checkpoints"]
    assert "notes.txt" in row["unchecked"]
    for name in sorted(set(os.listdir(folder)) - set(row["unchecked"])):
        whole = (folder / name).read_bytes()
        os.truncate(folder / name, len(whole) // 2)
        assert name in keepstep_command("verify", folder, status=1).stdout
        (folder / name).write_bytes(whole)
    assert not files.held_under(folder)
