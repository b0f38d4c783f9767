"""What every section of the configuration shares: strictness, and sizes and times as typed."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from orchestrator.config.spelling import items, nearest, tidy, warn

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?")
_BYTES = {None: 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_TIME_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]*)\s*")
_SECONDS = {
    name: seconds
    for names, seconds in [
        (("ms",), 0.001),
        (("s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hrs", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
    ]
    for name in names
}


def parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    found = _SIZE.fullmatch(tidy(value).lower())
    if not found:
        raise ValueError(f'{value!r} is not a size; write it like "512m" or "2g"')
    return int(float(found[1]) * _BYTES[found[2]])


def parse_duration(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    text = tidy(value).lower()
    parts = _TIME_PART.findall(text)
    if len(parts) == 1 and parts[0] == (text, ""):
        return float(text)
    if not parts or _TIME_PART.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f'{value!r} is not a time; write it like "90s", "30m" or "1h30m"')
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


Size = Annotated[
    int, Field(gt=0, strict=True), BeforeValidator(parse_size, json_schema_input_type=int | str)
]
"""Bytes. `2g`, `2G`, `2gb` and `2 GiB` all mean 2 GiB, as they do to Docker."""

Duration = Annotated[
    float,
    Field(gt=0, strict=True),
    BeforeValidator(parse_duration, json_schema_input_type=float | str),
]
"""Seconds, or text such as `90s`, `30m` or `1h30m`."""

_UNITS: dict[object, list[tuple[str, float]]] = {
    parse_size: [("g", GIB), ("m", MIB), ("k", KIB)],
    parse_duration: [("h", 3600), ("m", 60), ("s", 1), ("ms", 0.001)],
}
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}


def in_units(amount: Any, field: FieldInfo) -> Any:
    """A size or a time as it is written. Any other value stays as it is."""
    units = _UNITS.get(_parser(field), [])
    whole = (f"{amount / size:.0f}{unit}" for unit, size in units if amount / size % 1 == 0)
    return 0 if units and not amount else next(whole, amount)


def _parser(field: FieldInfo) -> object:
    return next((p.func for p in field.metadata if getattr(p, "func", None) in _UNITS), None)


def _other_unit(value: object, field: FieldInfo) -> str | None:
    """How a bare number is read and what was likelier meant, if it is far from the default."""
    text, usual = str(value).strip(), field.default
    if not re.fullmatch(r"\d+(\.\d+)?", text) or not isinstance(usual, int | float):
        return None
    number = float(text)
    if _parser(field) is parse_size and 0 < number * 2**16 <= usual:
        unit = "g" if number < 64 and usual >= GIB else "m"
        return f'a bare number is bytes, so did you mean "{text}{unit}"?'
    if _parser(field) is parse_duration and text.endswith("000") and number >= 100 * usual:
        return f'a bare number is seconds, so did you mean "{in_units(number / 1000, field)}"?'
    return None


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _names(value: object) -> object:
    given = _one_or_more(value)
    if not (isinstance(given, list | tuple) and all(isinstance(text, str) for text in given)):
        return given
    return [tidy(name) for text in given for name in items(text.replace("|", ",")) or [text]]


OneOrMore = BeforeValidator(_one_or_more)
"""For a list that may be given as its only item."""
Names = BeforeValidator(_names)
"""For a list of names, which hold no padding, no invisible character, no comma and no bar."""


class Section(BaseModel):
    """A frozen group of settings, in which a misspelt key is an error and not a default."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # a setting may hold a secret
    )

    @model_validator(mode="before")
    @classmethod
    def _name_nearest_key(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                near = nearest(str(key), cls.model_fields)
                known = ", ".join(cls.model_fields)
                hint = f"did you mean {near!r}?" if near else f"the keys here are {known}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return data

    @field_validator("*", mode="wrap")
    @classmethod
    def _speak_in_units(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if _parser(field) is None:
            return validate(value)
        doubt = _other_unit(value, field)
        try:
            amount = validate(value)
        except ValidationError as error:
            faults = [
                f"it must be {_BOUNDS[kind]} {in_units(bound, field)}, not {value!r}"
                for kind, bound in error.errors()[0].get("ctx", {}).items()
                if kind in _BOUNDS
            ]
            if not (faults or doubt):
                raise
            raise ValueError("; ".join(filter(None, [*faults, doubt]))) from None
        if doubt:
            warn(f"The setting {info.field_name} is {value}; {doubt} If not, add its unit.")
        return amount


def settings_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each setting of the model and of its sections, by its whole key: `limits.memory`."""
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from settings_of(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field
