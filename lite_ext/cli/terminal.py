"""Terminal output of the commands."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.text import Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_sanitized(text: str, stream: TextIO | None = None) -> None:
    """Print `text` with control characters escaped, so labels can't inject escape sequences."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    escaped = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    print(escaped.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def print_error(severity: str, cause: object) -> None:
    """Print `cause` as one line on stderr, prefixed with `severity`."""
    print_sanitized(
        f"{severity}: {' '.join(str(cause).splitlines()) or type(cause).__name__}", sys.stderr
    )


@contextmanager
def show_row_progress(label: str) -> Iterator[Callable[[int], None]]:
    """Show a spinner if stderr is a terminal, and yield a function that updates its row count."""
    with Console(stderr=True).status(label) as status:
        yield lambda row_count: status.update(Text(f"{label}: {row_count:,} rows"))
