"""Walk nested data that comes from outside, to a limited depth."""

from collections.abc import Iterator
from typing import Any

Container = dict[Any, Any] | list[Any] | tuple[Any, ...]
_KINDS = dict, list, tuple


def containers(value: Any, max_depth: int, *, dotted_keys: bool = False) -> Iterator[Container]:
    """Yield each dict, list and tuple in `value`, starting with `value` itself at depth 0.

    One that lies deeper than `max_depth` raises RecursionError, as Python's own parsers do. The
    walk is depth first, so that happens at once for a list that holds itself. With `dotted_keys`,
    each dot in a key counts as a level.
    """
    stack: list[tuple[Any, int]] = [(value, 0)] if isinstance(value, _KINDS) else []
    while stack:
        container, depth = stack.pop()
        is_dict = isinstance(container, dict)
        if dotted_keys and is_dict:
            depth += max((str(key).count(".") for key in container), default=0)
        if depth > max_depth:
            raise RecursionError(f"nested more than {max_depth} levels deep")
        yield container
        children = container.values() if is_dict else container
        stack += [(child, depth + 1) for child in children if isinstance(child, _KINDS)]
