"""The hooks that keepstep has in any framework just now."""

import sys

from keepstep.adapters import patching


def installed_hooks():
    """The methods that are wrapped, and keepstep's entries in PyTorch's own tables of hooks."""
    found = [f"{cls.__name__}.{name}" for cls, name in patching._wrapped]
    for home in ("torch.nn.modules.module", "torch.optim.optimizer"):
        for name, hooks in vars(sys.modules[home]).items() if home in sys.modules else ():
            if name.startswith("_global_") and isinstance(hooks, dict):
                modules = [getattr(hook, "__module__", "") for hook in hooks.values()]
                found += [name for module in modules if module.startswith("keepstep")]
    return found
