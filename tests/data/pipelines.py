"""Small data pipelines of real libraries, under the names that the manual's table gives them."""

import io
import itertools
import random
import tarfile
import warnings

import numpy as np
import torch
from torch.utils import data

import keepstep
from tests.support import codes

SIZE, BATCH = 12, 3
GLOBAL_RNG = np.random.default_rng()


class Augmented(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1).item()])


class Global(Augmented):
    def __getitem__(self, index):
        return torch.tensor([index, GLOBAL_RNG.random()])


class Lazy(Augmented):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return torch.tensor([index, self.rng.random()])


def give_generator(_):
    info = data.get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        own = range(worker.id, SIZE, worker.num_workers) if worker else range(SIZE)
        return (torch.tensor([index, random.random()]) for index in own)


class Buffered(data.IterableDataset):
    """Its state forgets its shuffle buffer."""

    def __init__(self):
        self.read, self.start, self.rng = 0, 0, random.Random(0)

    def __iter__(self):
        self.read, self.start, buffer = self.start, 0, []
        while self.read < SIZE or buffer:
            while len(buffer) < 4 and self.read < SIZE:
                buffer.append(self.read)
                self.read += 1
            yield buffer.pop(self.rng.randrange(len(buffer)))

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]


class Counting(data.Sampler):
    """It counts its own epochs, and has no state to say so."""

    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(np.roll(np.arange(SIZE), self.epochs).tolist())


def table():
    import datasets

    return datasets.Dataset.from_dict({"id": list(range(SIZE))})


def noisy(row):
    return {"id": row["id"], "noise": random.random()}


def hf_stream(shuffled):
    stream = table().to_iterable_dataset(num_shards=4)
    return (stream.shuffle(seed=1, buffer_size=4) if shuffled else stream).map(noisy)


def hf_transformed():
    return table().with_transform(lambda rows: {**rows, "noise": np.random.rand(len(rows["id"]))})


def masking():
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["[PAD]", "[MASK]", "[UNK]", *"abcdefg"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]"
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)


SENTENCES = [{"input_ids": list(range(3, 10)) * 2}] * SIZE


class Sentences(data.IterableDataset):
    def __iter__(self):
        return iter(SENTENCES)


def stateful(dataset, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, BATCH, **settings)


def prepared(dataset, shuffle=False, **settings):
    import accelerate

    config = accelerate.DataLoaderConfiguration(**settings)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(data.DataLoader(dataset, BATCH, shuffle))


def in_fabric():
    import lightning

    sampler = data.DistributedSampler(range(SIZE), 1, 0)
    loader = data.DataLoader(Augmented(), BATCH, sampler=sampler)
    return lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)


def tf_data(generated=False):
    import tensorflow as tf

    source = tf.data.Dataset.range(SIZE)
    if generated:
        spec = tf.TensorSpec((), tf.int64)
        source = tf.data.Dataset.from_generator(lambda: range(SIZE), output_signature=spec)
    return source.shuffle(SIZE, seed=1).batch(BATCH).prefetch(2)


def grain_data():
    import grain

    source = grain.MapDataset.range(SIZE).shuffle(seed=1)
    return source.seed(2).random_map(lambda x, rng: x + rng.random()).to_iter_dataset().batch(BATCH)


def web(folder, shuffle):
    import webdataset

    if not (shard := folder / "shard.tar").exists():
        with tarfile.open(shard, "w") as archive:
            for index in range(SIZE):
                member = tarfile.TarInfo(f"{index}.cls")
                member.size = len(text := str(index).encode())
                archive.addfile(member, io.BytesIO(text))
    stages = [
        webdataset.SimpleShardList(str(shard)),
        webdataset.tarfile_to_samples(),
        *([getattr(webdataset, shuffle)(8)] if shuffle else []),
        webdataset.map(lambda sample: int(sample["cls"])),
    ]
    return data.DataLoader(webdataset.DataPipeline(*stages), BATCH)


def with_workers(make, **settings):
    """Loaders with no workers, with two, and with two that persist."""
    return [
        lambda _, more=more: data.DataLoader(make(), BATCH, **settings, **more)
        for more in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True})
    ]


# Each is given a folder for its files.
PIPELINES = {
    "Map-style `DataLoader`": with_workers(Augmented, shuffle=True),
    "Hugging Face dataset": with_workers(hf_transformed, shuffle=True),
    "Hugging Face stream": with_workers(lambda: hf_stream(False)),
    "Hugging Face stream, shuffled": with_workers(lambda: hf_stream(True)),
    "`StatefulDataLoader`, map-style": [
        lambda _: stateful(Augmented(), shuffle=True),
        lambda _: stateful(Augmented(), shuffle=True, num_workers=2),
    ],
    "`StatefulDataLoader` over a stream": [
        lambda _: stateful(hf_stream(False)),
        lambda _: stateful(hf_stream(True)),
        lambda _: stateful(hf_stream(True), num_workers=2, persistent_workers=True),
        lambda _: stateful(Stream(), num_workers=2),
        lambda _: stateful(Buffered()),
    ],
    "Prepared by accelerate: plain, stateful or seedable": [
        lambda _: prepared(Augmented(), True),
        lambda _: prepared(Augmented(), True, use_stateful_dataloader=True),
        lambda _: prepared(Augmented(), True, use_seedable_sampler=True),
    ],
    "A stream prepared by accelerate": [
        lambda _: prepared(hf_stream(True)),
        lambda _: prepared(hf_stream(True), use_stateful_dataloader=True),
        lambda _: prepared(hf_stream(False), dispatch_batches=False),
    ],
    "Prepared by Fabric": [lambda _: in_fabric()],
    "`tf.data` with a seeded shuffle": [lambda _: tf_data(), lambda _: tf_data(generated=True)],
    "grain": [lambda _: grain_data()],
    "A collator or transform that makes a generator at its first call": [
        *with_workers(Lazy),
        lambda _: data.DataLoader(SENTENCES, BATCH, collate_fn=masking()),
        lambda _: data.DataLoader(SENTENCES, BATCH, collate_fn=masking(), num_workers=2),
        lambda _: data.DataLoader(Sentences(), BATCH, collate_fn=masking()),
    ],
    "A generator in a global variable": [lambda _: data.DataLoader(Global(), BATCH)],
    "A generator from a `worker_init_fn`": with_workers(Lazy, worker_init_fn=give_generator)[1:2],
    "Your own `IterableDataset`": with_workers(Stream)[:2],
    "Your own, with a `state_dict` that forgets a buffer": with_workers(Buffered)[:1],
    "webdataset, not shuffled": [lambda folder: web(folder, "")],
    "webdataset, shuffled": [
        lambda folder: web(folder, "shuffle"),
        lambda folder: web(folder, "detshuffle"),
    ],
    "Random draws that go on in persistent workers": [
        with_workers(Stream)[2],
        with_workers(Lazy, worker_init_fn=give_generator)[2],
    ],
    "A sampler that counts its own epochs": [
        lambda _: data.DataLoader(range(SIZE), BATCH, sampler=Counting())
    ],
}


def plain(batch):
    if hasattr(batch, "keys"):
        return {key: plain(batch[key]) for key in batch}
    return np.asarray(batch).tolist()


def events(loader, epochs=2):
    """Each batch of some epochs, and each end of an epoch."""
    while loader.epoch < epochs:
        yield from map(plain, loader)
        yield f"epoch {loader.epoch}"


def stop_everywhere(make, folder, resume="auto"):
    """For each stop, whether the resumed run is the unbroken one, and the warnings that it drew."""

    def start(seed):
        for seed_with in (torch.manual_seed, random.seed, np.random.seed):
            seed_with(seed)
        return keepstep.Checkpoint(data=keepstep.ResumableLoader(make(folder), resume=resume))

    ckpt, unbroken = start(0), []
    for event in itertools.chain([None], events(ckpt.data)):
        unbroken.append(event)
        ckpt.write(folder / f"stop-{len(unbroken)}")
    outcomes = []
    for stop in range(1, len(unbroken)):
        resumed = start(stop)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", keepstep.KeepstepWarning)
            resumed.restore(folder / f"stop-{stop}").assert_consumed()
            is_exact = list(events(resumed.data)) == unbroken[stop:]
        told = list(map(str, codes.ours(caught)))
        outcomes.append((is_exact, told))
    return unbroken[1:], outcomes
