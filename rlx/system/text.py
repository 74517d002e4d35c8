"""Turning a file that a user has saved into text."""

# What editors and spreadsheets save. In any other 8-bit encoding, keys and numbers read the same.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"


def decode(data: bytes) -> str:
    """The text of a file, whichever editor or spreadsheet saved it."""
    import chardet

    return data.decode(
        chardet.detect(data, include_encodings=_ENCODINGS)["encoding"] or "utf-8", "replace"
    )
