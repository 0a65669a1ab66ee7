"""What the names of folders, files, arrays and columns say about a data set."""

import re
import unicodedata

PARTS = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k", "te"), "test"),
}
# Where a name has the words of several roles, as `image_labels` has, the first role here wins.
ROLES = {
    "class names": ("names", "classes", "classnames"),
    "depths": ("depth", "depths"),
    "labels": ("y", "label", "labels", "target", "targets", "class", "category", "digit"),
    "images": ("x", "image", "images", "img", "imgs", "input", "inputs", "data", "features", "frames", "pixels"),
}
FILLERS = ("set", "idx1", "idx3", "ubyte")

_ROLE_WORDS = [word for words in ROLES.values() for word in words]
_FUSED = re.compile("({0})?({1})({0}|set)?".format("|".join(_ROLE_WORDS), "|".join(PARTS)))


def words(name: str) -> list[str]:
    """The words of `x_test`, `XTest` or `xtest`, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    found: list[str] = []
    for word in re.findall(r"[^\W_]+", spaced):
        fused = _FUSED.fullmatch(word)
        found += filter(None, fused.groups()) if fused else [word]
    return found


def part_named(name: str) -> str:
    """ "train", "validation" or "test", or nothing. The last word that names a part decides."""
    return next((PARTS[word] for word in reversed(words(name)) if word in PARTS), "")


def role_named(name: str) -> str:
    """One of `ROLES`, or nothing."""
    return next((role for role, known in ROLES.items() if set(known) & set(words(name))), "")


def other_words(name: str) -> list[str]:
    """What a name says beside its part and role, such as `emnist` and `letters`."""
    return [word for word in words(name) if word not in (*PARTS, *_ROLE_WORDS, *FILLERS)]


def spelling_key(name: str) -> str:
    """A key that is equal for names that differ only in letter case, spacing, or how their accents are composed."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts "2" before "10", whatever the letter case."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def listed(names: list[str], most: int = 12) -> str:
    """The names separated by commas, with those after the first `most` only counted."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
