"""The values of Arrow and Parquet files, as the same records would be in JSON."""

from typing import TYPE_CHECKING, Any

from moe.data.conversations import parsed

if TYPE_CHECKING:
    from pyarrow import Field

_JSON = "arrow.json"


def _holds_json(field: "Field") -> bool:
    """A pyarrow that does not know the type leaves its name in the field's metadata."""
    stated = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return getattr(field.type, "extension_name", None) == _JSON or stated == _JSON.encode()


def plain(value: Any, field: "Field", where: str, *, decodes: bool) -> object:
    """Returns a value without its null fields, since Arrow gives every object the fields that any has.

    Args:
      decodes: Arrow's JSON type and its maps become what they stand for.
    """

    def inner(own: object, its_field: "Field") -> object:
        return plain(own, its_field, where, decodes=decodes)

    if isinstance(value, str):
        return parsed(value, f"{where}: {field.name!r}", "a value") if decodes and _holds_json(field) else value
    kind = getattr(field.type, "storage_type", field.type)
    if isinstance(value, dict):
        return {key: inner(own, kind.field(key)) for key, own in value.items() if own is not None}
    if isinstance(value, list) and hasattr(kind, "item_field"):
        return {key: inner(own, kind.item_field) for key, own in value} if decodes else value
    return [inner(own, kind.value_field) for own in value] if isinstance(value, list) else value
