"""Recognising keepstep's warnings by their code and by what they name, never by their wording."""

import ast
import re
import warnings

from keepstep import KeepstepWarning


def pattern(code, *names):
    """A regular expression for a message that has this code and contains each of the names.

    `code` may be several codes joined by `|`. A name is a path, a file name, a value or a piece
    of API such as `keep_live=`. It must appear as whole words, so `ckpt-1` is not in `ckpt-10`.
    """
    ending = rf".*\[({code})\]"
    return "(?s)" + "".join(f"(?=.*{_whole(str(name))}{ending})" for name in names) + ending


def _whole(name):
    before, after = r"(?<![^\W_])", r"(?![^\W_])"  # No letter or digit may be next to it.
    return before * name[0].isalnum() + re.escape(name) + after * name[-1].isalnum()


def matches(message, code, *names):
    """Whether a warning, or its text, has this code and contains each of the names."""
    return re.match(pattern(code, *names), str(message)) is not None


def ignore(code, *names):
    """Add a filter that ignores these warnings."""
    warnings.filterwarnings("ignore", pattern(code, *names), KeepstepWarning)


def ours(caught):
    """The `KeepstepWarning`s among those that `catch_warnings` or `recwarn` has recorded."""
    return [one.message for one in caught if one.category is KeepstepWarning]


def argument(message, name):
    """The list or dict that a warning or an error advises for a keyword argument."""
    return ast.literal_eval(re.search(rf"{name}=(\{{.*?\}}|\[.*?\])", str(message))[1])
