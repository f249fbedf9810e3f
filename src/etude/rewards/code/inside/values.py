"""Python values as JSON, so that what the tests compare has none of the code's methods.

Pickle would not do: even a restricted one lets the sender set attributes of the receiver's classes.
"""

import builtins
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from typing import Any

# Subclasses come before their bases.
_MAPPINGS: dict[str, Any] = {k.__name__: k for k in (Counter, OrderedDict, defaultdict, dict)}
_SEQUENCES: dict[str, Any] = {k.__name__: k for k in (list, tuple, set, frozenset, deque)}
_TYPES = {k.__name__: k for k in (bool, int, float, complex, str, bytes)} | _MAPPINGS | _SEQUENCES
# The module of each of these, and the attributes that make it again.
_RECORDS = {
    "complex": ("builtins", "real imag"),
    "range": ("builtins", "start stop step"),
    "slice": ("builtins", "start stop step"),
    "Fraction": ("fractions", "numerator denominator"),
    "datetime": ("datetime", "year month day hour minute second microsecond"),
    "date": ("datetime", "year month day"),
    "timedelta": ("datetime", "days seconds microseconds"),
}


class Values:
    """Packs data by value. Any other object stays with its owner, and travels as a number."""

    def __init__(self, stand_in: Callable[[str, bool], Any]) -> None:
        self._stand_in = stand_in
        self._kept: list[Any] = []
        self._theirs: dict[int, Any] = {}
        self._references: dict[int, list[Any]] = {}  # by id

    def keep(self, value: Any) -> list[Any]:
        """From now on, this object travels as a number."""
        if id(value) not in self._references:
            kind: Any = type(value)
            if isinstance(value, type) and issubclass(value, Exception):
                packed = ["error", len(self._kept), value.__name__, self.pack(value.__base__)]
            else:
                packed = ["mine", len(self._kept), kind.__name__, kind.__eq__ is not object.__eq__]
            self._references[id(value)] = packed
            self._kept.append(value)
        return self._references[id(value)]

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str, float) or (kind is int and abs(value) < 2**63):
            return value
        if id(value) in self._references:
            return self._references[id(value)]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return self.pack(value.tolist())
        if isinstance(value, int):
            return ["int", hex(value)]
        if isinstance(value, str | float):
            return value  # JSON writes a subclass as its base
        if isinstance(value, bytes | bytearray):
            return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["named", kind.__name__, kind._fields, self.pack([*value])]
        for name, base in _MAPPINGS.items():
            if isinstance(value, base):
                pairs = [[self.pack(key), self.pack(item)] for key, item in value.items()]
                return [name, pairs, self.pack(getattr(value, "default_factory", None))]
        for name, base in _SEQUENCES.items():
            if isinstance(value, base):
                return [name, [self.pack(item) for item in value]]
        for name, (module, fields) in _RECORDS.items():
            if isinstance(value, getattr(sys.modules.get(module), name, ())):
                return [name, [self.pack(getattr(value, field)) for field in fields.split()]]
        if isinstance(value, getattr(sys.modules.get("decimal"), "Decimal", ())):
            return ["Decimal", str(value)]
        if kind is type and _builtin_type(value.__name__) is value:
            return ["type", value.__name__]
        return self.keep(value)

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        tag, first, *rest = packed
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(self.unpack, first))
        if tag in _MAPPINGS:
            items = {self.unpack(key): self.unpack(item) for key, item in first}
            factory = [self.unpack(rest[0])] if tag == "defaultdict" else []
            return _MAPPINGS[tag](*factory, items)
        if tag in _RECORDS:
            return getattr(__import__(_RECORDS[tag][0]), tag)(*map(self.unpack, first))
        if tag in ("mine", "error"):
            return self._theirs[first] if first in self._theirs else self._register(*packed)
        if tag == "named":
            return namedtuple(first, rest[0], rename=True)(*self.unpack(rest[1]))
        readers: dict[str, Callable[[Any], Any]] = {
            "int": lambda text: int(text, 16),
            "bytes": bytes.fromhex,
            "bytearray": bytearray.fromhex,
            "Decimal": lambda text: __import__("decimal").Decimal(text),
            "type": _builtin_type,
            "yours": self._kept.__getitem__,
        }
        return readers[tag](first)

    def _register(self, tag: str, number: int, name: str, detail: Any) -> Any:
        """Make the stand-in for an object of the other end, when it is first seen."""
        if tag == "mine":
            theirs = self._stand_in(str(name), bool(detail))
        else:  # `except` takes only a real class
            base = self.unpack(detail)
            theirs = type(name, (base if issubclass(base, Exception) else Exception,), {})
        self._theirs[number], self._references[id(theirs)] = theirs, ["yours", number]
        return theirs


def _builtin_type(name: str) -> Any:
    found = getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else _TYPES.get(name)
