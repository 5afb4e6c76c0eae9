"""Read the text files that list images."""

import codecs
import contextlib
import re

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath

# Windows-1252 decodes the bytes of any code page, but into sequences that Western European text lacks: a run or a
# whole word of non-ASCII characters, a symbol inside a word, a rare letter, or two languages' letters in one word.
_MOJIBAKE = re.compile(
    r"[^\0-\x7f]{3}|(?<![a-zA-Z\d])[^\0-\x7f]{2}(?![a-zA-Z\d])|[^\W\d][³¹¼¾¿‚„ˆ˜†‡‰][^\W\d]|[\0ðþýÐÞÝ¤¦¨¬¯¸ƒ]|õ(?!e)"
    r"|[øæ]\w{0,30}[áíèìù]|[áíèìù]\w{0,30}[øæ]"
)


def read_text(path: AnyPath) -> str:
    """Return the text of the file `path`; or raise `InputError` unless it is UTF-8, UTF-16 or Windows-1252."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    data = path.read_bytes()
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A detector cannot choose from a few labels: charset-normalizer reads some valid UTF-8 as Windows-1252.
    for encoding in ["utf-16"] if is_utf_16 else ["utf-8-sig", "cp1252"]:
        with contextlib.suppress(UnicodeError):
            text = data.decode(encoding)
            if encoding != "cp1252" or not _MOJIBAKE.search(text):
                return text
    raise InputError(
        f"Cannot determine the text encoding of {path}. Save it again as UTF-8 (in a spreadsheet, as CSV UTF-8)."
    )
