"""The hooks that keepstep has in any framework just now."""

import sys

from keepstep.runtime import patching


def installed_hooks():
    """The methods that are wrapped, and keepstep's entries in PyTorch's own tables of hooks.

    A wrapper that only passes calls on, and that another library has wrapped in turn, is no hook.
    It cannot be taken off: the first `torch.compile` wraps methods of `nn.Module` for good.
    """
    found = [
        f"{cls.__name__}.{name}"
        for (cls, name), wrappers in patching._wrapped.items()
        if any(wrapper.wanted or vars(cls).get(name) is wrapper.attribute for wrapper in wrappers)
    ]
    for home in ("torch.nn.modules.module", "torch.optim.optimizer"):
        for name, hooks in vars(sys.modules[home]).items() if home in sys.modules else ():
            if name.startswith("_global_") and isinstance(hooks, dict):
                modules = [getattr(hook, "__module__", "") for hook in hooks.values()]
                found += [name for module in modules if module.startswith("keepstep")]
    return found
