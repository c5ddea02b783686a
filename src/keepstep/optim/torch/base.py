"""The base class of the optimizers, which offers both PyTorch's and Keras's API.

To *bind* a parameter is to add it to a parameter group. As in Keras, that can happen as late as the
first step. A *slot* is one tensor of a parameter's optimizer state, such as Adam's `m`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, SupportsInt

import torch
from torch import Tensor

from keepstep.manifest.dtypes import Array
from keepstep.optim import frameworks, keras_config, schedules, update_rules
from keepstep.optim.hyperparams import checked, evaluate
from keepstep.optim.torch import differentiation, groups, lists, updates
from keepstep.optim.torch.groups import Group, Setting
from keepstep.optim.torch.updates import Batch, Update

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Gradients = Mapping[Tensor, Tensor | None]


class Optimizer(torch.optim.Optimizer):
    """The base of `Adam`, `SGD` and `RMSprop`.

    A hyperparameter is a number, a scalar tensor, a function of no arguments, or a schedule. Each
    is also an attribute, which reads from the first group and assigns to all of them.

    Attributes:
        name: What the names in `variables()` begin with.
        binds_late: Whether the optimizer was created without parameters. A restore then gives it
            the parameters that it had when it was saved.

    Examples:
        >>> weight, optimizer = torch.ones((), requires_grad=True), keepstep.optim.Adam(0.1)
        >>> loss = optimizer.minimize(lambda: weight**2, {"w": weight})
        >>> int(optimizer.iterations), optimizer.get_slot_names()
        (1, ['m', 'v'])
        >>> optimizer.learning_rate = 0.01
        >>> optimizer.param_groups[0]["lr"]
        0.01
    """

    rule: ClassVar[update_rules.Rule]

    lr = learning_rate = Setting("learning_rate")
    decay = Setting("decay")
    variant = Setting("variant")

    def __init__(self, params: Any, name: str, settings: dict[str, Any]) -> None:
        for value in (params, settings["learning_rate"]):
            frameworks.check(value, self.rule.name, "torch")
        if settings.get("epsilon", 0.0) is None:
            settings["epsilon"] = update_rules.default_epsilon(self.rule, settings["variant"])
        defaults: Group = {}
        groups.write(defaults, {key: checked(key, value) for key, value in settings.items()})
        self.name, self.binds_late = name, params is None
        self._keys = tuple(settings)
        self._iterations = torch.zeros((), dtype=torch.int64, device="cpu")
        # The last value that each callable hyperparameter returned, by group index and name.
        self._last: dict[tuple[int, str], float] = {}
        super().__init__([{"params": []}] if params is None else params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        own = ("name", "binds_late", "_keys", "_iterations", "_last")
        return super().__getstate__() | {key: vars(self)[key] for key in own}

    @property
    def iterations(self) -> Tensor:
        """The number of steps taken. Assign a number to set it, or a tensor to use as counter."""
        return self._iterations

    @iterations.setter
    def iterations(self, count: Tensor | SupportsInt) -> None:
        if not isinstance(count, Tensor):
            self._iterations.fill_(int(count))
        elif count.numel() == 1 and not count.requires_grad:
            self._iterations = count
        else:
            raise ValueError("iterations must be a tensor of one element that needs no gradient.")

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own, under Keras's names or PyTorch's."""
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), list):
            for param in param_group["params"][:1]:
                frameworks.check(
                    param[-1] if isinstance(param, tuple) else param, self.rule.name, "torch"
                )
        given = groups.read(param_group) if isinstance(param_group, dict) else {}
        own = {key: checked(key, given[key]) for key in self._keys if key in given}
        super().add_param_group(param_group)
        groups.write(param_group, groups.read(self.defaults) | given | own)

    def bind(self, var_list: Any) -> None:
        """Add variables to the first parameter group, unless they are already in a group."""
        known = {param for group in self.param_groups for param in group["params"]}
        new: dict[Tensor, str | None] = {}
        for name, param in self._named(var_list):
            if not param.is_leaf:
                raise ValueError("A variable is the result of an operation. Pass leaf tensors.")
            if param not in known:
                new.setdefault(param, name)
        first = self.param_groups[0]
        if any(new.values()) or "param_names" in first:  # Either all groups have names, or none.
            labels = self._labels()
            for group in self.param_groups:
                group.setdefault("param_names", [labels[param] for param in group["params"]])
            first["param_names"] += [n or str(i) for i, n in enumerate(new.values(), len(known))]
        first["params"] += new

    def build(self, var_list: Any = None) -> None:
        """Create the optimizer state for these variables now, instead of at their first step.

        Variables that are in no parameter group are added to the first. By default, the state is
        created for all of the optimizer's trainable parameters.
        """
        wanted = None if var_list is None else self._named(var_list)
        self.bind(wanted or [])
        chosen = {param for _, param in wanted or ()}
        for group in self.param_groups:
            initial = self.rule.slots(groups.read(group))
            for param in group["params"]:
                if param.requires_grad if wanted is None else param in chosen:
                    self._slots(param, initial)

    def step(self, closure: Callable[[], Any] | None = None, *, grads: Any = None) -> Any:
        """Take one step with each parameter's `.grad`, or with `grads`, a dict by parameter."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            # Under `torch.compile` only the arithmetic is traced, and it gets its scalars as
            # tensors. So schedules are called at every step, and a new value causes no
            # recompilation.
            for settings, factors, dense in _eagerly(self._begin)(grads, _is_compiling()):
                for update in dense:
                    updates.apply_dense(self.rule, settings, factors, update)
        return loss

    def minimize(
        self,
        loss: Tensor | Callable[[], Tensor],
        var_list: Any = None,
        *,
        process_group: "ProcessGroup | None" = None,
    ) -> Tensor:
        """Take one step to minimise the sum of a loss, and return the loss. No `.grad` changes.

        Args:
            loss: A function of no arguments that computes the loss, or the loss itself.
            var_list: Tensors, named tensors or a module; or a function that returns them, which is
                called after the loss. By default, all of the optimizer's parameters.
            process_group: A group of ranks to sum the gradients over, as in `apply_gradients`.
        """
        with torch.enable_grad():
            value = loss() if callable(loss) else loss
            if var_list is None:
                var_list = list(self._labels())
            elif callable(var_list) and not isinstance(var_list, torch.nn.Module):
                var_list = var_list()
            pairs = _eagerly(self._differentiate)(value, var_list)
        self.apply_gradients(pairs, process_group=process_group)
        return value.detach()

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], *, process_group: "ProcessGroup | None" = None
    ) -> None:
        """Take one step for only these variables. New ones join the first parameter group.

        Args:
            grads_and_vars: Pairs of a gradient, which may be sparse or `None`, and a variable.
            process_group: A group of ranks to sum the gradients over first. All its ranks have to
                call with the same variables in the same order.
        """
        self.step(grads=_eagerly(self._gather)(grads_and_vars, process_group))

    def get_slot_names(self) -> list[str]:
        """Return the names of the optimizer state created so far, such as `["m", "v"]`."""
        return [n for n in self.rule.all_slots if any(n in s for s in self.state.values())]

    def get_slot(self, variable: Tensor, name: str) -> Tensor:
        """Return one of a variable's slots, which its first step or `build` creates."""
        slots = self.state.get(variable, {})
        if name not in slots:
            there = f"has {', '.join(slots)}" if slots else "has none until its first step"
            raise KeyError(f"{self.name} has no slot {name!r} for this variable, which {there}.")
        return slots[name]  # type: ignore[no-any-return]

    def named_variables(self) -> list[tuple[str, Tensor]]:
        """The iteration count and then the slots, each with a name like `Adam/fc.weight/m`."""
        labels = self._labels()
        return [(f"{self.name}/iter", self._iterations)] + [
            (f"{self.name}/{label}/{slot}", self.state[param][slot])
            for slot in self.rule.all_slots
            for param, label in labels.items()
            if slot in self.state.get(param, ())
        ]

    def variables(self) -> list[Tensor]:
        """Return the iteration count and then the slots, as views that each have a `.name`."""
        return [lists.with_name(name, tensor) for name, tensor in self.named_variables()]

    def get_weights(self) -> list[Array]:
        """Return NumPy copies of the iteration count and the slots, in legacy Keras's order."""
        return [lists.to_numpy(tensor) for _, tensor in self.named_variables()]

    def set_weights(self, weights: Sequence[object]) -> None:
        """Set the iteration count and the slots from a list of arrays.

        The list is in the order of `get_weights`, which is also that of legacy Keras.

        Raises:
            ValueError: The list does not fit. Nothing has changed.
        """
        if not len(weights) and not self.get_slot_names() and not self._iterations:
            return  # Keras returns an empty list for an optimizer that has taken no step.
        fresh = not self.get_slot_names() and len(weights) > 1
        try:
            if fresh:
                self.build()
            targets = self.named_variables()
            values = self._fitted([lists.to_tensor(weight) for weight in weights], targets)
        except BaseException:
            if fresh:
                self.state.clear()
            raise
        for (_, target), value in zip(targets, values, strict=True):
            target.copy_(value)

    def get_config(self) -> dict[str, Any]:
        """The first group's settings, under Keras's names."""
        settings = groups.read(self.param_groups[0])
        return {"name": self.name} | {key: keras_config.stored(settings[key]) for key in self._keys}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], params: Any = None) -> Self:
        """Create an optimizer from its config, or from that of Keras's class of the same name."""
        return cls(params, **keras_config.arguments(config))

    def stored_settings(self, group: int) -> dict[str, Any]:
        """Return a group's hyperparameters as plain data.

        A function is not called. It is represented by the last value that it returned, or by
        `None`.
        """
        settings = groups.read(self.param_groups[group])
        for key, value in settings.items():
            if groups.is_code(value):
                settings[key] = self._last.get((group, key))
            elif schedules.is_stock(value):
                settings[key] = schedules.serialize(value)
        return settings

    def load_settings(self, group: int, stored: Mapping[str, Any]) -> None:
        """Set the hyperparameters of the group with index `group` from stored plain data.

        A live hyperparameter that is a custom function is kept, and one that is a tensor is filled
        in place.
        """
        live = self.param_groups[group]
        for key, value in groups.read(stored).items():
            old = groups.read(live).get(key)
            if key in self._keys and (value is None or groups.is_code(old)):
                if isinstance(value, float):
                    self._last[group, key] = value
            elif isinstance(old, Tensor) and isinstance(value, Tensor):
                old.detach().copy_(value)
            elif key in self._keys and isinstance(value, Mapping):
                groups.assign(live, key, schedules.deserialize(value))
            else:
                groups.assign(live, key, value)

    def state_dict(self) -> dict[str, Any]:
        """Return PyTorch's usual state dict, with `iterations` added to each group.

        Schedules and functions among the hyperparameters are converted to plain data.
        """
        state = super().state_dict()
        for position, packed in enumerate(state["param_groups"]):
            groups.write(packed, self.stored_settings(position))
            packed["iterations"] = int(self._iterations)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict. As in PyTorch, the state is matched to parameters by position.

        An optimizer that was created without parameters therefore needs `build(var_list)` first.
        """
        if not all({"iterations", *self._keys} <= {*groups.read(g)} for g in _groups(state_dict)):
            raise ValueError(f"This is not the state of a keepstep.optim.{type(self).__name__}.")
        live = self.param_groups
        super().load_state_dict(state_dict)
        loaded, self.param_groups = self.param_groups, live
        for position, group in enumerate(loaded):
            self.iterations = group.pop("iterations")
            self.load_settings(position, group)

    def _named(self, var_list: object) -> differentiation.Named:
        return differentiation.named(var_list, self.rule.name)

    def _labels(self) -> dict[Tensor, str]:
        """Map each parameter to its name, or to its position if its group has no names."""
        labels: dict[Tensor, str] = {}
        for group in self.param_groups:
            names = group.get("param_names")
            for index, param in enumerate(group["params"]):
                labels[param] = names[index] if names else str(len(labels))
        return labels

    def _fitted(self, values: list[Tensor], targets: list[tuple[str, Tensor]]) -> list[Tensor]:
        """Check the values for `set_weights` against their `targets`, and return those to load."""
        lists.check(values, targets)
        return values

    def _differentiate(self, loss: Tensor, var_list: object) -> list[tuple[object, object]]:
        """Return the gradients of a loss, as the pairs that `apply_gradients` takes."""
        frameworks.check(loss, self.rule.name, "torch")
        named = list({pair[1]: pair for pair in self._named(var_list)}.values())
        return list(zip(differentiation.of_loss(loss, [p for _, p in named]), named, strict=True))

    def _gather(
        self, grads_and_vars: Iterable[Any], process_group: "ProcessGroup | None"
    ) -> Gradients:
        """Return the gradients by parameter, summed over any process group. Bind new parameters."""
        pairs = list(grads_and_vars)
        named = self._named([variable for _, variable in pairs])
        grads = differentiation.by_parameter(
            (g, p) for (g, _), (_, p) in zip(pairs, named, strict=True)
        )
        if process_group is not None:
            grads = differentiation.summed(grads, process_group)
        if all(grad is None for grad in grads.values()):
            raise ValueError(
                f"None of the {len(grads)} variables has a gradient. Check that the loss depends "
                "on them, and that they have requires_grad=True."
            )
        self.bind(named)
        return grads

    def _slots(self, param: Tensor, initial: dict[str, float]) -> dict[str, Tensor]:
        """Return a parameter's slots, and create any missing ones with their `initial` values."""
        if not param.is_floating_point():
            raise TypeError(f"{self.name} takes real floating-point variables, not {param.dtype}.")
        if not initial:
            return {}
        state = self.state[param]
        for name, first in initial.items():
            if name not in state:
                state[name] = torch.full_like(param, first, requires_grad=False)
            elif state[name].device != param.device:  # The model has been moved since.
                state[name] = state[name].to(param.device)
        return {name: state[name] for name in initial}

    def _factors(self, group: int, settings: dict[str, Any], count: int) -> update_rules.Values:
        """Evaluate a group's hyperparameters at step `count`, and return the rule's scalars."""
        values = {key: evaluate(settings[key], count) for key in self._keys}
        self._last |= {(group, k): float(v) for k, v in values.items() if callable(settings[k])}
        return self.rule.factors(values, count, _cast)

    def _begin(self, grads: Gradients | None, compiling: bool) -> list[Batch]:
        """Count the step, apply its sparse and fused updates, and return the other updates."""
        if grads is None and not any(group["params"] for group in self.param_groups):
            raise ValueError(
                f"{self.name} has no parameters to step. Pass them to its constructor, or call "
                "minimize or apply_gradients."
            )
        count, planned = int(self._iterations), []
        # Do everything that can raise before changing any weight.
        for position, group in enumerate(self.param_groups):
            settings = groups.read(group)
            initial = self.rule.slots(settings)
            given = ((p, p.grad if grads is None else grads.get(p)) for p in group["params"])
            shares = [Update(p, g, self._slots(p, initial)) for p, g in given if g is not None]
            planned.append(Batch(settings, self._factors(position, settings, count), shares))
        self._iterations.add_(1)
        return [self._narrow(batch, compiling) for batch in planned]

    def _narrow(self, batch: Batch, compiling: bool) -> Batch:
        """Apply a batch's sparse and fused updates, and return a batch of the remaining ones."""
        settings, factors, dense = batch.settings, batch.factors, []
        for update in batch.updates:
            if update.grad.layout is torch.strided:
                dense.append(update)
            elif self.rule.moves_only_given_rows(settings):
                updates.apply_to_rows(self.rule, settings, factors, update)
            else:
                dense.append(update._replace(grad=update.grad.to_dense()))
        dense = self._shortcut(factors, dense)
        if compiling:
            factors = {key: torch.tensor(v, dtype=torch.float64) for key, v in factors.items()}
        switches = {k: settings[k] for k in self._keys if isinstance(settings[k], bool | str)}
        return Batch(switches, factors, dense)

    def _shortcut(self, factors: update_rules.Values, dense: list[Update]) -> list[Update]:
        """Apply the updates that have a faster kernel than the rule, and return the others."""
        return dense


_is_compiling = torch.compiler.is_compiling


def _eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if _is_compiling() else function  # type: ignore[no-untyped-call]


def _groups(state_dict: dict[str, Any]) -> list[Group]:
    return state_dict.get("param_groups") or [{}]


def _cast(value: Tensor | float, rounded: bool) -> float:
    if isinstance(value, Tensor):
        return float(value.detach())
    return update_rules.single(value) if rounded else float(value)
