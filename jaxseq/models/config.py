"""A checkpoint's `config.json`, and the refusal of options that are not implemented."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

type ActivationName = Literal["relu", "gelu", "gelu_tanh", "silu"]

_ACTIVATIONS: dict[str, ActivationName] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Config(Mapping[str, Any]):
    """Settings that can be hashed, as everything in a module but its arrays must be.

    A setting that is `null` counts as one that is left out, so `get` gives its default.
    """

    def __init__(self, settings: Mapping[str, Any], file: str = "config.json") -> None:
        self.file = file
        self.text = json.dumps(dict(settings), indent=2, sort_keys=True) + "\n"
        self._settings = json.loads(self.text)

    def __getitem__(self, name: str) -> Any:
        if name not in self._settings:
            raise KeyError(f"{self.file} has no `{name}`.")
        return self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.text == other.text

    def __repr__(self) -> str:
        return f"Config({self._settings})"

    def get(self, name: str, default: Any = None) -> Any:
        value = self._settings.get(name)
        return default if value is None else value

    def replace(self, changes: Mapping[str, Any]) -> Config:
        """A copy with these settings."""
        return Config({**self._settings, **changes}, self.file)

    def require(self, name: str, *implemented: Any) -> Any:
        """Returns a setting, which must be one of `implemented`. The first is its default."""
        value = self.get(name, implemented[0])
        if value not in implemented:
            raise ValueError(
                f"{self.file} sets `{name}` to {json.dumps(value)}, which jaxseq does not "
                f"implement. It takes {', '.join(map(json.dumps, implemented))}."
            )
        return value

    def activation(self, name: str, default: str) -> ActivationName:
        """This library's name for the activation function in a setting."""
        return _ACTIVATIONS[self.require(name, *dict.fromkeys([default, *_ACTIVATIONS]))]
