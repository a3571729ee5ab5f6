"""Computes with texts and numbers that the source spells out, since layers are often chosen and reached by name."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gradsan.static.values import Call, Const, Map, Seq, Value, const, constant, number

FUNCTIONS: dict[str, Callable[..., object]] = {f.__name__: f for f in (int, float, str, min, max, abs)}
_TEXT_METHODS = frozenset({"split", "lower", "upper", "strip", "startswith", "endswith", "isdigit", "format"})
_WIDE_FIELD = re.compile(r"\d{3}|\*|:[^}]*\{")  # could make a text of any length


def computed(function: Callable[..., object], operands: Sequence[Value]) -> Value | None:
    """The function's result, if all operands are known texts or numbers."""
    known: list[Any] = [constant(operand) for operand in operands]
    if known and all(isinstance(value, str | int | float) for value in known):
        with suppress(TypeError, ValueError, LookupError, AttributeError, ArithmeticError):  # as the program would fail
            result = function(*known)
            is_loose = any(isinstance(operand, Const) and operand.loose for operand in operands)
            return Const(result, loose=True) if is_loose and type(result) in (int, float) else _literal(result)
    return None


def call_method(text: Const, name: str, call: Call) -> Value:
    """A method of a constant."""
    if name not in _TEXT_METHODS or call.kwargs or call.open_ended or _WIDE_FIELD.search(str(text.value)):
        return number()
    return computed(getattr(str, name), [text, *call.args]) or number()


def interpolated(template: str, values: Value) -> Value:
    """`template % values`."""
    operands = values.items if isinstance(values, Seq) else [values]
    return (not _WIDE_FIELD.search(template) and computed(lambda *known: template % known, operands)) or number()


def formatted(value: Value, spec: Value) -> Value:
    """`format(value, spec)`."""
    return (not _WIDE_FIELD.search(str(constant(spec))) and computed(format, [value, spec])) or number()


def from_json(text: Value) -> Value:
    """Settings that are spelled out in the source, or as the default of an environment variable."""
    return computed(json.loads, [text]) or number()


def _literal(value: object) -> Value:
    if isinstance(value, dict):
        return Map({key: _literal(item) for key, item in value.items()})
    return Seq(list(map(_literal, value)), kind="list") if isinstance(value, list) else const(value)
