"""What all of the API's objects and lists have in common, as far as we read it."""

from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class Metadata(msgspec.Struct, frozen=True, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    # Only a page of a list has these.
    next_page: str | None = msgspec.field(default=None, name="continue")
    remaining_item_count: int | None = None


class Object(msgspec.Struct):
    metadata: Metadata = Metadata()


class Page(msgspec.Struct, Generic[T]):
    metadata: Metadata
    items: list[T] | None  # required, so that no other object is read as an empty list
