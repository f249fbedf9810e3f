"""One end of the line between the tests and the code. Each calls the other's objects over it."""

import json
import operator
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from .values import Values

_MUTABLE = (list, dict, set, deque, bytearray)
# Only between two of the code's objects: `abs(result - expected)` would hand over the answer.
_BINARY = ("add", "sub", "truediv", "floordiv", "mod", "matmul", "and", "or", "lt", "le")
_SPECIAL: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (getattr, setattr, iter, next, len, bool, str, repr, abs)},
    **{n: getattr(operator, f"__{n}__") for n in ("getitem", "setitem", "delitem", "mul", "neg")},
    **{name: getattr(operator, f"__{name}__") for name in _BINARY},
    "instancecheck": lambda kind, value: isinstance(value, kind),
}


class Stopped(BaseException):
    """The other end is gone, or hit a limit. It is no Exception, so that tests do not catch it."""


class Remote:
    """Stands in for an object of the other end. It never asks that object what it equals."""

    def __init__(self, peer: "Peer", kind: str, has_equality: bool) -> None:
        vars(self).update(_peer_=peer, _kind_=kind, _has_equality_=has_equality)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._peer_.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._peer_.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Remote) and self._has_equality_ and self._kind_ == other._kind_):
            return self is other
        return bool(self._peer_.ask("state", self) == self._peer_.ask("state", other))

    def __hash__(self) -> int:
        return hash(self._kind_) if self._has_equality_ else id(self)

    def __repr__(self) -> str:
        quiet = self._peer_.quiet
        return f"<{self._kind_} object>" if quiet else str(self._peer_.ask("repr", self))


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any) -> Any:
        if name in _BINARY and not isinstance(arguments[0], Remote):
            return NotImplemented
        return self._peer_.ask(name, self, *arguments)

    return method


for _name in _SPECIAL.keys() - {"getattr", "repr"}:
    setattr(Remote, f"__{_name}__", _forward(_name))


def _state(value: Any) -> Any:
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return (slots | getattr(value, "__dict__", {})) or repr(value)


class Peer:
    def __init__(self, reader: BinaryIO, writer: BinaryIO, limit: int) -> None:
        self._reader, self._writer, self._limit = reader, writer, limit
        self.values = Values(lambda *details: Remote(self, *details))
        self.operations: dict[str, Callable[..., Any]] = _SPECIAL | {
            "state": _state,
            "call": self._called,
        }
        self.quiet = False  # while True, describing a Remote runs none of its code

    def send(self, *message: Any) -> None:
        try:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
        except OSError:
            raise self.lost("ended") from None

    def receive(self) -> tuple[str, Any]:
        line = self._reader.readline(self._limit)
        if not line.endswith(b"\n"):
            raise self.lost("output" if len(line) == self._limit else "ended")
        try:
            kind, content = json.loads(line)
            return kind, self.values.unpack(content)
        except Exception:
            raise self.lost("garbled") from None

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.send(operation, self.values.pack([*arguments]))
        kind, content = self.serve()
        if kind == "value":
            return content
        try:
            error = content[0].__new__(content[0])  # a built-in's __init__ may want more
            Exception.__init__(error, str(content[1]))
            error.explained = str(content[2])
        except Exception:
            raise self.lost("garbled") from None
        if isinstance(error, StopIteration) and operation != "next":
            raise RuntimeError("StopIteration")  # or it would end a test's loop with no assert run
        raise error

    def serve(self) -> tuple[str, Any]:
        """Do what the other end asks, until it sends an answer."""
        while (message := self.receive())[0] not in ("value", "raised"):
            try:
                self.permit(*message)
                reply = "value", self.values.pack(self.operations[message[0]](*message[1]))
            except Exception as error:
                reply = "raised", self.values.pack([type(error), str(error), self.explain(error)])
            self.send(*reply)
        return message

    def call(self, function: Remote, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result, same_as, changed = self.ask("call", function, arguments, keywords)
        given = [*arguments, *keywords.values()]
        for number, new in changed.items():
            if isinstance(old := given[number], _MUTABLE):
                old.clear()
                old.update(new) if isinstance(old, dict | set) else old.extend(new)
        return result if same_as is None else given[same_as]

    def _called(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """The result, the argument that it is (if any), and the arguments that were changed."""
        given = enumerate([*arguments, *keywords.values()])
        before = [(n, v, self.values.pack(v)) for n, v in given if isinstance(v, _MUTABLE)]
        result = function(*arguments, **keywords)
        made = isinstance(function, type) and function.__module__ not in ("builtins", "collections")
        if made and isinstance(result, _MUTABLE):
            self.values.keep(result)  # as of `class Cache(dict)`, whose methods the tests will call
        same_as = next((number for number, value, _ in before if value is result), None)
        return result, same_as, {n: v for n, v, old in before if self.values.pack(v) != old}

    def permit(self, operation: str, arguments: Any) -> None:
        """Raise if the other end may not ask for this."""

    def explain(self, error: BaseException) -> str:
        return f"{type(error).__name__}: {error}"

    def lost(self, reason: str) -> BaseException:
        return Stopped(reason)
