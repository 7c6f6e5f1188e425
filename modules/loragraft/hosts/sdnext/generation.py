"""The result of one press of Generate, which may have many cells, batches and passes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from loragraft.hosts.sdnext.outcome import Outcome
from loragraft.hosts.sdnext.session import LoadedModel

_revisions = itertools.count()


@dataclass(frozen=True)
class Pass:
    """One call of the `lora` network within a `Generation`.

    image: "cell 2", "batch 3" or both; empty if the generation has one batch.
    tags: as the prompt has them.
    """

    image: str
    hires: bool
    tags: str
    model: LoadedModel | None
    outcome: Outcome


class Generation:
    """Every pass of one job of the WebUI. The network adds them; the page and the API show the worst.

    fields: the job's dictionary of parameters. A grid's cells are copies of one request, which all share it, and
    nothing else that the WebUI hands to a network tells that they belong together.
    """

    def __init__(self, fields: dict[str, Any] | None = None) -> None:
        self.fields = fields
        self.passes: Sequence[Pass] = ()  # replaced whole, as the page reads it from another thread
        self.revision = next(_revisions)
        self._cells = 0

    def add(self, p: Any, tags: str, model: LoadedModel | None, outcome: Outcome) -> None:
        hires = is_hires(p)
        batch = getattr(p, "iteration", 0) + 1
        if batch == 1 and not hires:
            self._cells += 1
        names = [f"cell {self._cells}"] if getattr(p, "xyz", False) else []
        names += [f"batch {batch}"] if getattr(p, "n_iter", 1) > 1 else []
        self.passes = [*self.passes, Pass(", ".join(names), hires, tags, model, outcome)]
        self.revision = next(_revisions)

    def correct_latest(self, outcome: Outcome) -> None:
        """For what shows only once the pass has run."""
        *earlier, latest = self.passes
        self.passes = [*earlier, replace(latest, outcome=outcome)]
        self.revision = next(_revisions)

    @property
    def worst(self) -> Pass | None:
        """The first of them, if several are as bad."""
        return max(self.passes, key=lambda each: each.outcome.verdict.severity, default=None)

    @property
    def last_hosted(self) -> Pass | None:
        return next((each for each in reversed(self.passes) if each.outcome.uses), None)

    @property
    def earlier_model(self) -> str | None:
        """The name of the model that the result is of, if that is no longer the loaded one."""
        worst = self.worst
        return None if worst is None or worst.model is None or worst.model.is_loaded else worst.model.name

    def summary(self) -> dict[str, Any]:
        """What the page shows under the prompt."""
        worst = self.worst
        if worst is None:
            return {**Outcome().verdict.as_json(), "consequence": None, "warnings": [], "earlier_model": None}
        verdict = worst.outcome.verdict
        alike = [each for each in self.passes if each.outcome.verdict.headline == verdict.headline]
        place = self._places(alike)
        return {
            "state": verdict.state,
            "headline": f"{place}: {verdict.headline}" if place else verdict.headline,
            "consequence": f"No adapter was applied to {place or 'the image'}." if verdict.state == "failed" else None,
            "warnings": self._warnings(),
            "earlier_model": self.earlier_model,
        }

    def as_json(self) -> dict[str, Any]:
        """The summary, the worst pass in detail, and a line for each pass."""
        worst = self.worst
        passes = [
            {"name": self.name_of(each), "tags": each.tags, **each.outcome.verdict.as_json()} for each in self.passes
        ]
        return {**(Outcome() if worst is None else worst.outcome).as_json(), **self.summary(), "passes": passes}

    def name_of(self, one: Pass) -> str:
        """Such as "cell 2, hires pass". Empty for the only pass."""
        has_hires = any(each.hires for each in self.passes)
        stage = "the hires pass" if one.hires else "the first pass" if has_hires else ""
        return " of ".join(filter(None, (stage, one.image)))

    def _warnings(self) -> list[str]:
        passes_by_warning: dict[str, list[Pass]] = {}
        for each in self.passes:
            for warning in dict.fromkeys(each.outcome.warnings):
                passes_by_warning.setdefault(warning, []).append(each)
        placed = [(self._places(passes), warning) for warning, passes in passes_by_warning.items()]
        return [f"{place}: {warning}" if place else warning for place, warning in placed]

    def _places(self, some: Sequence[Pass]) -> str:
        """Names the first of them. Empty if they are all the passes."""
        first = self.name_of(some[0])
        if len(some) == len(self.passes) or not first:
            return ""
        return first if len(some) == 1 else f"{first} and {len(some) - 1} more"


def is_hires(p: Any) -> bool:
    return bool(getattr(p, "is_hr_pass", False))
