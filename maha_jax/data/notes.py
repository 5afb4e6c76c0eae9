"""Notes on what was excluded or decided while loading, for the caller to show and store."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MAX_SHOWN_ITEMS = 8
_MAX_ITEM_LENGTH = 200


class Note(NamedTuple):
    """A statement and all the items that it applies to. Paths are relative to the source."""

    text: str
    items: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} ({len(self.items):,}): {format_items(self.items)}." if self.items else f"{self.text}."


def make_notes(text: str, items: Iterable[str]) -> tuple[Note, ...]:
    """Return one note on `items`, or no note if `items` is empty."""
    item_texts = tuple(map(str, items))
    return (Note(text, item_texts),) if item_texts else ()


def format_items(items: Sequence[str]) -> str:
    """Join the first few `items` into one line. Control characters, which file names may contain, are escaped."""
    shown_items = [
        item if len(item) <= _MAX_ITEM_LENGTH else item[:_MAX_ITEM_LENGTH] + "..." for item in items[:_MAX_SHOWN_ITEMS]
    ]
    if len(items) > _MAX_SHOWN_ITEMS:
        shown_items.append(f"and {len(items) - _MAX_SHOWN_ITEMS:,} more")
    text = "; ".join(shown_items)
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
