"""Telling a file's name from a text among a command's arguments, and reading a file of text."""

from pathlib import Path, PurePath

from ultra_infer.base.errors import InputError
from ultra_infer.tasks.items import is_file

TEXT_SUFFIXES = (".txt", ".md")
MAX_TEXT_BYTES = 2**26


def names_a_file(argument: str) -> bool:
    """Return whether an argument is meant as a file: one that exists, or one word that ends like a text file's name.

    A word without a suffix or a folder stays a text, since it may be a file's name by chance.
    """
    if is_file(argument):
        path = PurePath(argument)
        return bool(path.suffix) or path.name != argument
    return len(argument.split()) == 1 and "://" not in argument and argument.lower().endswith(TEXT_SUFFIXES)


def read_text_file(path: Path) -> str:
    """Return a file's text, without a BOM and with each line ended by a newline alone."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text or text.startswith("%PDF-"):
        raise InputError(f"{path} is not plain text. Save it as UTF-8 text.")
    return text
