"""What several jobs do with the loaded model: take it from the WebUI for their turn, and generate unsaved images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loragraft.hosts.sdnext import preferences
from loragraft.hosts.sdnext.generation import Generation
from loragraft.hosts.sdnext.jobs import Job, JobError
from loragraft.hosts.sdnext.network import AS_MOUNTED, GENERATION, Network
from loragraft.hosts.sdnext.session import Session
from modules import processing, shared

if TYPE_CHECKING:
    from loragraft.graft import ShellGraft

BUILT_IN_IMAGES = 8


@dataclass(frozen=True)
class Images:
    """What to generate while the model's inputs are captured. Without prompts, some of loragraft's own are used."""

    prompts: Sequence[str]
    size: int
    steps: int

    def chosen_prompts(self) -> list[str]:
        from loragraft.calibration.prompts import PROMPTS

        return list(self.prompts or PROMPTS[:BUILT_IN_IMAGES])

    def generate(self, prompt: str, seed: int, as_mounted: bool = False) -> None:
        """One image, which is not saved. `as_mounted` keeps the adapters that are on, whatever the prompt's tags."""
        p = processing.StableDiffusionProcessingTxt2Img(
            prompt=prompt,
            seed=seed,
            width=self.size,
            height=self.size,
            steps=self.steps,
            do_not_save_samples=True,
            do_not_save_grid=True,
        )
        setattr(p, GENERATION, Generation())
        setattr(p, AS_MOUNTED, as_mounted)
        try:
            result = processing.process_images(p)
        finally:
            p.close()
        if not (result and result.images) and not shared.state.interrupted:
            raise JobError("The WebUI made no image: see its log.")


def require_model(session: Session) -> None:
    session.refresh()
    if session.model is None:
        raise JobError("No model is loaded: load one first.")


@contextmanager
def hosting_graft(job: Job, network: Network) -> Iterator[ShellGraft]:
    """Take the job's turn, and give the graft that hosts the user's requests."""
    with job.turn():
        require_model(network.session)
        choices = preferences.read()
        if not network.session.quantized:
            raise JobError("The loaded model is not quantized: load one that is.")
        if not choices.enabled:
            raise JobError("loragraft is off: switch it on in Settings.")
        network.take_over(processing.StableDiffusionProcessingTxt2Img())
        yield network.session.attach(choices.settings)


@contextmanager
def any_graft(job: Job, network: Network) -> Iterator[ShellGraft]:
    """Take the job's turn, and give a graft on the loaded model, even on one that is left to the WebUI."""
    with job.turn():
        require_model(network.session)
        network.take_over(processing.StableDiffusionProcessingTxt2Img())
        with network.session.temporary_graft(preferences.read().settings) as graft:
            yield graft
