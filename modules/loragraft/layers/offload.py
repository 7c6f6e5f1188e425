"""Deprecated: import `routes.offload`."""

from loragraft.routes.offload import *  # noqa: F403
