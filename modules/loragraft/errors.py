"""The library's one public exception, and how its messages quote strangers' text."""


def printable(text: object) -> str:
    """`text` with its control characters spelled out, so that it can't steer a terminal or start a line of a log."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


class AdapterError(Exception):
    """A file that can't be used. The message names the file and the cause, and nothing has changed."""

    def __str__(self) -> str:
        return printable(super().__str__())


class NothingFits(AdapterError):
    """A sound file with no layer in this model. A host that keeps a model's parts apart tries it on the others."""
