"""Pass a user's function only the keywords that it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


class Keywords:
    """The keyword arguments of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.named = {p.name for p in named}
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if self.takes_any or key in self.named}
