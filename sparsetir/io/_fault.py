"""What a reader raises; `read_file` adds the file's name."""

_LONGEST_QUOTE = 60


class FileFault(Exception):
    """The reason why a file is refused, and its line where there is one."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.line = line


def quote(text: str) -> str:
    """A piece of a file, made short and printable for a message."""
    text = text.strip(" \t\n")
    return ascii(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")
