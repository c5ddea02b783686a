"""What the integrations with trainers have in common."""

import importlib
import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from keepstep import RandomState, ResumableLoader, UnsupportedError
from keepstep.expert import fingerprint


def check_hooks(obj: object, hooks: Mapping[str, Iterable[str]], package: str, tested: str) -> None:
    """Raise unless an object has some attributes, and those that are methods take some arguments.

    Args:
        obj: An object or a class of the package.
        hooks: For each attribute, which may have dots in it, the names of the arguments.
        package: The package's name.
        tested: A version of it that has them all.
    """
    lacking = []
    for name, arguments in hooks.items():
        try:
            found = operator.attrgetter(name)(obj)
        except AttributeError:
            lacking.append(name)
            continue
        lacking += [
            f"{name}({a}=)" for a in arguments if a not in inspect.signature(found).parameters
        ]
    if lacking:
        version = importlib.import_module(package).__version__
        raise UnsupportedError(
            f"keepstep cannot resume a run with {package} {version}, which lacks "
            f"{', '.join(lacking)}. Install {package}=={tested}, or a newer keepstep."
        )


@contextmanager
def shadowed(obj: object, **attributes: Any) -> Iterator[None]:
    """Give one object other methods or attributes for a block. Its class is left alone."""
    held = vars(obj)
    earlier = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            held.pop(name, None)
        held.update(earlier)


def resumable(loader: Iterable[Any]) -> ResumableLoader[Any]:
    """Wrap a loader, unless it is wrapped. The global generators stay as they are."""
    if isinstance(loader, ResumableLoader):
        return loader
    generators = RandomState()
    before = generators.state_dict()
    wrapped = ResumableLoader(loader)
    generators.load_state_dict(before)
    return wrapped


def seed_workers_apart(loader: Any) -> None:
    """Give a loader with persistent workers a generator of its own, unless it has one.

    It would draw from PyTorch's in its first pass alone, which a resumed run makes once more.
    """
    import torch

    inner = getattr(loader, "base_dataloader", loader)
    if getattr(inner, "persistent_workers", False) and inner.generator is None:
        inner.generator = torch.Generator().manual_seed(torch.initial_seed())


def loads_at_random(loader: Any) -> bool:
    """Whether a loader's first batch differs between two tries. No global generator moves."""
    import torch

    generators, batches = RandomState(), loader.batch_sampler
    before = generators.state_dict()
    try:
        probe = torch.utils.data.DataLoader(
            loader.dataset,
            None if batches is None else getattr(batches, "batch_size", None) or 1,
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, 1),  # A dataset may open files only in a worker.
            worker_init_fn=loader.worker_init_fn,
        )
        return fingerprint(next(iter(probe), None)) != fingerprint(next(iter(probe), None))
    except Exception:  # A dataset may take only its own sampler's keys. That must not stop a run.
        return False
    finally:
        generators.load_state_dict(before)


def overrides(cls: type, base: type, method: str) -> bool:
    """Whether a class has another method of some name than one of its bases."""
    return getattr(cls, method, None) is not getattr(base, method, None)
