"""MLIR's types and attributes, read as plain Python values."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parcomp.errors import ParcompError
from parcomp.ir.attributes import MAX_NESTING
from parcomp.sharding.spec import BOOL, FLOATS, ITEMSIZE, Spec, numpy_dtype

T = TypeVar("T")

STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_STRING = re.compile(STRING)
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[#!]?[A-Za-z_][\w.$]*")
_NUMBER = re.compile(r"[-+]?(?:0x[0-9A-Fa-f]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)")
_SUFFIX = re.compile(r"\s*:\s*(?:[su]?i\d+|b?f\d+|index)\b")
_BRACKET = re.compile(rf"{STRING}|->|[<>()\[\]{{}}]")
_TENSOR = re.compile(r"tensor<((?:\d{1,18}x)*)([a-z]\w*|complex<\w+>)>")
_ELEMENT = re.compile(r"[^\s,\[\]]+")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_ENUM = re.compile(r"\w+ (\w+)")
_RECORD = re.compile(r"\s*(\w+ = .*)?", re.DOTALL)


class CutShort(ParcompError):
    """The text ends inside a construct, which may go on in the next line."""


class Dense(NamedTuple):
    """The text of a tensor literal. It is decoded only if it is used."""

    text: str
    spec: Spec

    def array(self) -> np.ndarray:
        """Its elements; a scalar if one stands for all."""
        shape, dtype = self.spec
        if self.text.startswith('"'):
            data = bytes.fromhex(self.text[3:-1])
            flat = np.frombuffer(data, np.uint8 if dtype == BOOL else numpy_dtype(dtype))
            if dtype == BOOL:
                packed = flat.size not in (1, self.spec.size) or (flat.size == 1 and 0 < flat < 255)
                bits = np.unpackbits(flat, bitorder="little")[: self.spec.size] if packed else flat
                flat = bits != 0
        else:
            elements = [_element(word, dtype) for word in _ELEMENT.findall(self.text)]
            with np.errstate(over="ignore"):
                flat = np.array(elements, numpy_dtype(dtype))
        if flat.size not in (1, self.spec.size):
            raise ParcompError(f"{self.spec} has {self.spec.size} elements, not {flat.size}")
        return flat.reshape(() if flat.size == 1 else shape)


def _element(word: str, dtype: str) -> Any:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{ITEMSIZE[dtype]}").view(numpy_dtype(dtype))[()]
    if dtype == BOOL:
        return {"true": True, "false": False, "1": True, "0": False}[word]
    return float(word) if dtype in FLOATS else int(word)


@lru_cache(maxsize=1 << 12)
def _spec(text: str) -> Spec:
    """A type that is no static tensor keeps its text as its dtype, for an error to show."""
    if not (match := _TENSOR.fullmatch(text)):
        return Spec((), text)
    return Spec(tuple(map(int, match[1].split("x")[:-1])), match[2])


def unquoted(literal: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        if len(match[1]) == 2:
            return bytes.fromhex(match[1].decode())
        return {b"n": b"\n", b"t": b"\t"}.get(match[1], match[1])

    return _ESCAPE.sub(byte, literal[1:-1].encode(errors="replace")).decode(errors="replace")


class Scanner:
    """A position in one statement's text."""

    def __init__(self, text: str, depth: int = 0) -> None:
        self.text, self.at, self.depth = text, 0, depth

    def peek(self) -> str:
        """The next character that is no space; empty at the end."""
        self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
        return self.text[self.at : self.at + 1]

    def take(self, token: str) -> bool:
        self.peek()
        if is_next := self.text.startswith(token, self.at):
            self.at += len(token)
        return is_next

    def expected(self, what: str) -> ParcompError:
        if not self.peek():
            return CutShort(f"the line ends where {what} should follow; complete it")
        upcoming = self.text[self.at : self.at + 24]
        return ParcompError(f"expected {what}, not {upcoming!r}; give the text as JAX prints it")

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self.expected(repr(token))

    def match(self, pattern: re.Pattern[str]) -> str | None:
        self.peek()
        if not (match := pattern.match(self.text, self.at)):
            return None
        self.at = match.end()
        return match[0]

    def name(self) -> str:
        """A bare word or a quoted one."""
        if word := self.match(_WORD):
            return word
        if literal := self.match(_STRING):
            return unquoted(literal)
        raise self.expected("a name")

    def bracketed(self) -> str:
        """The raw text inside the bracket that opens here."""
        start, depth = self.at, 0
        for match in _BRACKET.finditer(self.text, start):
            # `<=` occurs only in strings, and `->` is matched whole.
            depth += (match[0] in ("<", "(", "[", "{")) - (match[0] in (">", ")", "]", "}"))
            if depth == 0:
                self.at = match.end()
                return self.text[start + 1 : match.start()]
        self.at = len(self.text)
        raise self.expected("a closing bracket")

    def listed(self, item: Callable[[], T], closer: str) -> list[T]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ParcompError(f"attributes nest more than {MAX_NESTING} deep; flatten them")
        items: list[T] = []
        while not (self.take(closer) if closer else not self.peek()):
            if items:
                self.expect(",")
            items.append(item())
        self.depth -= 1
        return items

    def type(self) -> Spec:
        if text := self.match(_TENSOR):
            return _spec(text)
        if not (word := self.match(_WORD)):
            raise self.expected("a type")
        return _spec(f"{word}<{self.bracketed()}>" if self.peek() == "<" else word)

    def types(self) -> tuple[Spec, ...]:
        """With or without parentheses."""
        if self.take("("):
            return tuple(self.listed(self.type, ")"))
        specs = [self.type()]
        while self.take(","):
            specs.append(self.type())
        return tuple(specs)

    def entry(self) -> tuple[str, Any]:
        return self.name(), self.value() if self.take("=") else True

    def dictionary(self) -> dict[str, Any]:
        """The `{key = value}` that stands here, if any."""
        return dict(self.listed(self.entry, "}")) if self.take("{") else {}

    def value(self) -> Any:
        first = self.peek()
        if first == "{":
            return self.dictionary()
        if self.take("["):
            return tuple(self.listed(self.value, "]"))
        if first == "(":
            inputs = self.types()
            self.expect("->")
            return inputs, (self.types() if self.peek() == "(" else (self.type(),))
        if first == "<":
            return self.bracketed()
        if self.take("@") or first == '"':
            return self.name()
        if number := self.match(_NUMBER):
            self.match(_SUFFIX)
            if "x" in number or number.lstrip("-+").isdigit():
                return int(number, 16 if "x" in number else 10)
            return float(number)
        if not (word := self.match(_WORD)):
            raise self.expected("a value")
        if self.text.startswith(("<", "("), self.at):
            return self._parametric(word, self.bracketed())
        return {"true": True, "false": False}.get(word, word)

    def _parametric(self, word: str, body: str) -> Any:
        if word in ("dense", "dense_resource"):
            self.expect(":")
            spec = self.type()
            return Dense(body.strip(), spec) if word == "dense" else Dense("", Spec((), word))
        if word == "array":
            inner = Scanner(body.partition(":")[2], self.depth)
            return tuple(inner.listed(inner.value, ""))
        if word.startswith(("#stablehlo", "#chlo")):
            if enum := _ENUM.fullmatch(body):
                return enum[1]
            if _RECORD.fullmatch(body):
                inner = Scanner(body, self.depth)
                return dict(inner.listed(inner.entry, ""))
        return body
