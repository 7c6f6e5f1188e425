"""What the planner asks of a route."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Protocol

from loragraft.deltas import Term

if TYPE_CHECKING:
    from loragraft.routes.layer import Layer
    from loragraft.routes.stack import Stack


class MountGroup(Protocol):
    """Layers that can only change together."""

    def commit(self) -> None:
        """Called once after any of its mounts was installed, removed or given new strengths."""


class Mount(ABC):
    """A change to the model that hosting or the capture can put on and take off, such as a stack on its layer.

    `install` and `remove` can be called in any state; only `install` may fail.
    """

    group: MountGroup | None = None
    place: Hashable = None
    """Mounts with one place take it over from each other in `install`, so the old one need not be removed first."""
    bakes_strength = False
    """True if strengths are multiplied into tensors, so that `restrength` has work to do."""

    @abstractmethod
    def install(self) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...

    def restrength(self) -> None:  # noqa: B027 (most mounts read the shared buffer)
        """Take up the stack's current strengths."""


class Route(ABC):
    """One way to carry a whole stack on a layer. Every route carries a change of bias."""

    name: str
    in_reserve = False
    """True if it is used only when asked for, in exact mode, or when no other route can carry the stack."""
    calls_forward = False
    """True if the layer's own forward still runs within it, so that a route that speeds that up is of use."""

    @abstractmethod
    def cost(self, layer: Layer, terms: Sequence[Term]) -> float | None:
        """The share of the layer's time that these terms add, or None if it can't carry them.

        It comes from shapes, so that a request always takes the same route. The terms may be on the meta device.
        """

    @abstractmethod
    def build(self, layer: Layer, stack: Stack) -> Mount:
        """Allocate all that the stack needs and change nothing: the previous request may still be on the layer."""

    def label(self, layer: Layer, terms: Sequence[Term]) -> str:
        """What the report calls it when it carries these terms."""
        return self.name

    def speeds_up(self, layer: Layer) -> bool:
        """Whether it beats the layer's own forward with an empty stack, which `Settings.accelerate` then mounts."""
        return False

    def max_rank(self, layer: Layer) -> int | None:
        """The most ranks that it carries in all, if there is a limit."""
        return None
