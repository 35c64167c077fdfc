"""Finds live models for an optimizer that its framework gives only parameters."""

from __future__ import annotations

import gc
from itertools import compress
from typing import Any


def find_instances(cls: type) -> list[Any]:
    """Return the instances of `cls` that the garbage collector tracks."""
    classes, pending = set(), [cls]
    while pending:
        classes.add(current := pending.pop())
        pending += type.__subclasses__(current)
    # `isinstance` would read `__class__`, which makes a lazy proxy object load its target.
    objects = gc.get_objects()
    return list(compress(objects, map(classes.__contains__, map(type, objects))))
