"""Decode text files and tokenize names."""

import re
import unicodedata
from pathlib import Path

DEFAULT_ENCODINGS = ["utf-8", "windows-1252"]
MISSING_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "?"}


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode `path` with `encoding`; by default, by byte-order mark, as UTF-8 or Windows-1252."""
    content = path.read_bytes()
    try:
        text = content.decode(encoding) if encoding else _decode_with_default_encodings(content)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a text encoding, such as utf-8") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} ({error}); pass --encoding") from error
    if text is None or "\0" in text:  # NUL means binary data, or UTF-16 without a byte-order mark
        expected = encoding or "UTF-8 or Windows-1252"
        raise ValueError(f"{path} is not text in {expected}; pass --encoding")
    return unicodedata.normalize("NFC", text.lstrip("\ufeff"))


def _decode_with_default_encodings(content: bytes) -> str | None:
    from bs4 import UnicodeDammit  # slow to import

    if not content.strip(b"\xef\xbb\xbf"):
        return ""
    # Latin-1 decodes any bytes, so UnicodeDammit never falls back to guessing.
    decoded = UnicodeDammit(content, user_encodings=[*DEFAULT_ENCODINGS, "latin-1"])
    bom_encoding = decoded.detector.sniffed_encoding
    allowed = [bom_encoding] if bom_encoding else DEFAULT_ENCODINGS
    return decoded.unicode_markup if decoded.original_encoding in allowed else None


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, split at non-letters and camel-case boundaries.

    >>> tuple(map(split_words, ["HWDB1.1trn_gnt", "patientID", "MNISTTrainSet"]))
    (['hwdb', 'trn', 'gnt'], ['patient', 'id'], ['mnist', 'train', 'set'])
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return re.findall(r"[^\W\d_]+|#", spaced.lower())
