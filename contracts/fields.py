"""Field types shared by the contracts."""

import json
import os
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from sluiceway.contracts.limits import MAX_JSON_DEPTH, MAX_METADATA_BYTES, MAX_NAME_CHARACTERS


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds half of a character (a lone surrogate) at position {error.start}") from None
    return text


def _printable(name: str) -> str:
    if not name.isprintable() and min(name) < " ":
        raise ValueError("must not hold control characters")
    return name


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _no_booleans(values: Any) -> Any:
    """One pass, where a validator on each item would be a call to Python for each."""
    if isinstance(values, list | tuple) and bool in set(map(type, values)):
        raise ValueError("must be numbers")
    return values


def full_model_name(model: Any) -> Any:
    """A folder goes by its full path, so that workers and clients agree however each one spells it."""
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)  # noqa: PTH112 (Path.is_dir can raise)
    return os.path.realpath(model) if is_folder else model


def _json_bytes(value: Any) -> int:
    return len(_encodable(json.dumps(value, allow_nan=False, ensure_ascii=False)).encode())


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, (dict, list))}.values()
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def _writable(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    _json_bytes(value)
    return value


def _small(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    size = _json_bytes(metadata)
    if size > MAX_METADATA_BYTES:
        raise ValueError(f"takes {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}")
    return metadata


Text = Annotated[str, AfterValidator(_encodable)]
Name = Annotated[
    str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS), AfterValidator(_encodable), AfterValidator(_printable)
]
ModelName = Annotated[Text, Field(min_length=1), AfterValidator(_printable)]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_not_boolean)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(fail_fast=True), BeforeValidator(_no_booleans)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_shallow), AfterValidator(_writable)]
Metadata = Annotated[dict[str, JsonValue], BeforeValidator(_shallow), AfterValidator(_small)]
