"""Console output that no encoding of `sys.stdout` can reject."""

import sys


def print_escaped(text: object) -> None:
    """Print `text`, with a backslash escape for each character that the console's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)  # noqa: T201
