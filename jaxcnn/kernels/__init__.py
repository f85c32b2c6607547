"""The CPU fast path. Only `jaxcnn.ops` imports it."""

from typing import Any


def accept(types: Any) -> bool:
    return False
