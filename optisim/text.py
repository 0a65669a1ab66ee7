"""Decoding users' text files, and escaping their text for display."""

import ftfy


def decode_text(content: bytes) -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252, with or without a BOM."""
    return ftfy.guess_bytes(content)[0].removeprefix("\ufeff")


def one_line(text: str) -> str:
    """The text with its tabs, line breaks and other unprintable characters written as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
