"""Tells whether a live PyTorch module still computes what its `torch.nn` class does."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

# A subclass may have its own of these, since no call of the module runs them.
_NOT_CALLED = frozenset(
    {
        *("__init__", "reset_parameters", "_reset_parameters", "train", "eval"),
        *("extra_repr", "__repr__"),
        *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__"),
        *("__firstlineno__", "__static_attributes__"),
        *("__annotate_func__", "__annotations_cache__"),
    }
)
_HOOKS = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"


class Part(NamedTuple):
    """A PyTorch module, and its path from the one that is being converted."""

    module: Any
    path: str = "module"

    def child(self, name: str) -> Part:
        return Part(getattr(self.module, name), f"{self.path}.{name}")

    def refuse(self, cause: str) -> ValueError:
        return ValueError(f"from_torch: cannot represent `{self.path}`: {cause}.")

    def kind(self, allowed: Iterable[str]) -> str:
        """The name of the `torch.nn` class, among `allowed`, whose function the module computes."""
        # Whoever holds a PyTorch module has imported torch already.
        torch = sys.modules.get("torch")
        for name in allowed if torch else ():
            if isinstance(self.module, stock := getattr(torch.nn, name)):  # type: ignore[union-attr]
                self._check_methods(stock)
                self._check_hooks()
                self._check_weights()
                return name
        raise TypeError(
            f"from_torch: `{self.path}` must be torch.nn's {' or '.join(allowed)}, "
            f"got {type(self.module).__name__}."
        )

    def _check_methods(self, stock: type) -> None:
        """Refuses a subclass or an attribute that hides anything a call could look up."""
        module, kind = self.module, type(self.module)
        if "parametrizations" in module._modules:
            raise self.refuse("it is parametrized; call `remove_parametrizations` first")
        for name in sorted(set(dir(stock)) - _NOT_CALLED):
            if inspect.getattr_static(module, name) is not inspect.getattr_static(stock, name):
                raise self.refuse(f"this {kind.__name__} has its own `{name}`")
        for name in (*vars(module), *module._parameters, *module._modules):
            if hasattr(kind, name) and not hasattr(stock, name):
                raise self.refuse(f"the class {kind.__name__} has its own `{name}`")

    def _check_hooks(self) -> None:
        everywhere = sys.modules["torch.nn.modules.module"]
        for hooks in _HOOKS:
            if getattr(self.module, f"_{hooks}") or getattr(everywhere, f"_global_{hooks}"):
                raise self.refuse(f"it has {hooks.replace('_', ' ')}; remove them first")

    def _check_weights(self) -> None:
        parameter = sys.modules["torch"].nn.Parameter
        for name, weight in self.module.named_parameters(recurse=False):
            if type(weight) is not parameter or getattr(self.module, name) is not weight:
                raise self.refuse(f"its `{name}` is not a plain `Parameter`")
