"""The base class of operation results."""

from typing import Any, ClassVar

import msgspec


class Summary(msgspec.Struct, kw_only=True):
    """The result of an operation. Its fields are the `--json` keys, and can be read as attributes or by key."""

    operation: ClassVar[str]
    warnings: list[str] = []

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return {"operation": self.operation, **fields}
