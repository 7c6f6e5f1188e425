"""The library's one public exception."""


class AdapterError(Exception):
    """A file that can't be used. The message names the file and the cause, and nothing has changed."""
