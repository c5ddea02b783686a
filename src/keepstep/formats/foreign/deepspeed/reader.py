"""Opens all files of one checkpoint, and checks that they are complete and from the same save."""

from contextlib import closing

from keepstep.formats import diagnose
from keepstep.formats.foreign.deepspeed import names, stage_zero, zero
from keepstep.formats.foreign.deepspeed.graph import GraphBuilder
from keepstep.formats.foreign.deepspeed.state_files import StateFile, items
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.pickles import plain
from keepstep.storage.store import Store


def read(store: Store, listed: list[str], folder: str, found: ForeignIndex) -> ForeignCheckpoint:
    """Index the checkpoint in `folder`, whose entries are `listed`."""
    files = _Files(store, folder, listed, found)
    model, frozen = files.first_model(), None
    with model.reading():
        _refuse_model_parallelism(folder, model)
        if model.fields.get("param_shapes") is None:
            if files.ranks_of("optim"):
                cause = "it is from a DeepSpeed that did not save the parameters' names with them"
                raise diagnose.unreadable(folder, f"{cause}. Load and save it with a newer one")
            training = stage_zero.read(model)
        else:
            first = files.of_rank("optim", 0)
            optimizers = files.of_all_ranks("optim", first, zero.world_size(first))
            training = zero.read(model, optimizers)
            if zero.is_stage_3(first) == (model.name == names.MODEL_FILE):
                raise zero.mixed(first, model, "ZeRO stage")
            if zero.is_stage_3(first):
                models = files.of_all_ranks("model", model, len(optimizers))
                for other in models[1:]:
                    zero.require_same(model, _counters(model), other, _counters(other))
                frozen = zero.frozen(models)
        found.body.root = GraphBuilder(found, model, training, frozen).root()
    checksummed = all(file.archive.checksummed for file in files.opened)
    stored = ForeignCheckpoint(folder, names.NAME, found, checksummed=checksummed)
    unread = set(listed) - {file.name for file in files.opened}
    stored.unchecked = sorted(name for name in unread if not name.startswith("."))
    stored.head.step = _step(model)
    return stored


def step_of(store: Store, listed: list[str], folder: str) -> int | None:
    """Return the `global_steps` of the checkpoint in `folder`, reading only one file's pickle."""
    with closing(ForeignIndex()) as found:
        return _step(_Files(store, folder, listed, found).first_model())


class _Files:
    """Opens the files of a folder, and adds them to an index.

    Attributes:
        opened: The files that have been opened.
    """

    def __init__(self, store: Store, folder: str, listed: list[str], found: ForeignIndex) -> None:
        self._store, self._folder, self._listed, self._found = store, folder, listed, found
        self._matches = list(filter(None, map(names.RANK_FILE.fullmatch, sorted(listed))))
        self.opened: list[StateFile] = []

    def ranks_of(self, kind: str) -> dict[int, str]:
        """Return the names of the ranks' files of one kind, by rank."""
        ranks: dict[int, str] = {}
        for match in self._matches:
            if match["kind"] == kind and ranks.setdefault(int(match["rank"]), match[0]) != match[0]:
                cause = f"it has {ranks[int(match['rank'])]} and {match[0]}, from different saves"
                raise diagnose.damaged(self._folder, cause)
        return ranks

    def first_model(self) -> StateFile:
        """Open the first rank's model file."""
        if not (ranks := self.ranks_of("model")):
            return self._open(names.MODEL_FILE)
        if names.MODEL_FILE in self._listed:
            cause = f"it has {names.MODEL_FILE} and {ranks[min(ranks)]}, from different saves"
            raise diagnose.damaged(self._folder, cause)
        return self.of_rank("model", 0)

    def of_rank(self, kind: str, rank: int, ranks: dict[int, str] | None = None) -> StateFile:
        """Open one rank's file. `ranks` is the result of `ranks_of`, if that is already known."""
        if (name := (ranks or self.ranks_of(kind)).get(rank)) is None:
            prefix = next((match["prefix"] for match in self._matches if match["kind"] == kind), "")
            name = names.rank_file(prefix, rank, kind)
        file = self._open(name)
        # Nothing else in a file of stage 3 says which rank wrote it.
        written = names.RANK_FILE.fullmatch(f"{file.archive.saved_as}.pt")
        if written and int(written["rank"]) != rank:
            raise diagnose.damaged(file.path, f"it is the file of rank {written['rank']}, renamed")
        return file

    def of_all_ranks(self, kind: str, first: StateFile, size: int) -> list[StateFile]:
        """Return `first` and the files of the other ranks of a job with world size `size`.

        Files of higher ranks are left over from an earlier save with the same tag.
        """
        ranks = self.ranks_of(kind)
        return [first, *(self.of_rank(kind, rank, ranks) for rank in range(1, size))]

    def _open(self, name: str) -> StateFile:
        path = self._store.join(self._folder, name)
        self.opened.append(StateFile(self._store, path, self._found))
        return self.opened[-1]


def _refuse_model_parallelism(folder: str, model: StateFile) -> None:
    degrees = items(model.fields.get("checkpoint_parallel_dimensions"))
    if degrees.get("pp_degree", 1) != 1 or model.fields["module"] is None:
        raise names.unsupported(folder, names.PIPELINE)
    if degrees.get("tp_degree", model.fields.get("mp_world_size", 1)) != 1:
        raise names.unsupported(folder, names.TENSOR)


def _counters(model: StateFile) -> dict[str, object]:
    with model.reading():
        keys = {"step count": "global_steps", "world size": "dp_world_size"}
        return {what: plain.value(model.fields[key]) for what, key in keys.items()}


def _step(model: StateFile) -> int | None:
    step = model.fields.get("global_steps")
    return step if type(step) is int and 0 <= step < 1 << 62 else None
