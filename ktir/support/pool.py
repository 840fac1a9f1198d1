"""One copy of each tensor, for a file that holds the weights of several plans."""

from collections.abc import Hashable

from ktir.support.host import HostTensor


class Pool:
    """Gives each tensor a key. Plans may have two names for one tensor, or one name for two."""

    def __init__(self) -> None:
        self.tensors: dict[str, HostTensor] = {}
        self._keys: dict[tuple[HostTensor, Hashable], str] = {}

    def add(self, name: str, tensor: HostTensor, form: Hashable = None) -> str:
        """Gives the key, which is the name unless that is taken. Each `form` is stored apart."""
        if (identity := (tensor.source(), form)) not in self._keys:
            key = name
            while key in self.tensors:
                key += f"@{len(self.tensors)}"
            self._keys[identity], self.tensors[key] = key, tensor
        return self._keys[identity]
