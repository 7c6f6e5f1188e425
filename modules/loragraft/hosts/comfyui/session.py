"""One graft for each of ComfyUI's modules, which the clones of its patcher take turns on."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.utils
from torch import nn

from loragraft.graft import PreparedRequest, ShellGraft
from loragraft.hosting.plan import LayerPlan, RequestPlan
from loragraft.hosting.prepare import PreparedAdapter
from loragraft.hosting.request import RequestedAdapter
from loragraft.hosts.comfyui import direct_reads, patches, status
from loragraft.hosts.comfyui.chain import AdapterChain
from loragraft.hosts.comfyui.host import ComfyHost, component_modules
from loragraft.hosts.comfyui.nunchaku import clear_own_loras
from loragraft.settings import Settings, Use

_sessions: weakref.WeakKeyDictionary[nn.Module, ComfySession] = weakref.WeakKeyDictionary()
"""By the first component. A session holds its modules weakly, so it ends when ComfyUI frees them."""


def show_progress(done: int, total: int) -> None:
    """On the node that is running. It raises if the user has cancelled."""
    comfy.utils.ProgressBar(total).update_absolute(done)


class _HalfGraft(ShellGraft):
    """The graft of a model or of a CLIP. A file's keys for the other one are no cause for a warning."""

    def _warnings(self, entry: RequestedAdapter, prepared: PreparedAdapter, plan: RequestPlan) -> list[str]:
        return super()._warnings(entry, replace(prepared, skipped=()), plan)


class ComfySession:
    """Prepares chains for the nodes, and mounts one for the patcher that is running, its owner.

    Between runs nothing of ours is on the module, so a clone without adapters neither shows nor calibrates any.
    """

    def __init__(self, patcher: Any) -> None:
        self.host = ComfyHost(patcher)
        self._is_clip = patcher.is_clip
        self.graft = _HalfGraft(self.host, self._at_rest(AdapterChain.of(patcher).settings))
        self._owner: weakref.ref[Any] | None = None
        self._mounted: PreparedRequest | None = None
        self._warnings: Sequence[str] = ()
        self._flagged: list[weakref.ref[nn.Module]] = []

    @classmethod
    def of(cls, patcher: Any) -> ComfySession:
        """Found anew from each patcher: hooks and a second GPU give a clone a module of its own."""
        session = cls.existing(patcher)
        if session is None or session.host.device != patcher.load_device:
            session = _sessions[_first_component(patcher)] = cls(patcher)
        session.host.follow(patcher)
        return session

    @staticmethod
    def existing(patcher: Any) -> ComfySession | None:
        return _sessions.get(_first_component(patcher))

    def prepare(self, request: Mapping[str, Use], settings: Settings) -> PreparedRequest:
        """Read and compress, or find in the cache. The module doesn't change."""
        self.graft.settings = replace(self._at_rest(settings), accelerate=settings.accelerate)
        return self.graft.prepare(request, progress=show_progress)

    def split(self, patcher: Any, chain: AdapterChain) -> tuple[Sequence[LayerPlan], PreparedRequest]:
        """The layers that ComfyUI patches for this chain, and the request that is left to mount."""
        if chain.links:
            clear_own_loras(patcher)
        return patches.split(self.prepare(chain.request(), chain.settings), patcher, chain.is_scheduled)

    def is_owner(self, patcher: Any) -> bool:
        """A patcher that is being freed may have lost its weak references already."""
        return self._owner is not None and self._owner() in (patcher, None)

    def start(self, patcher: Any) -> None:
        """Mount the patcher's chain: all of it, or after an error or a cancel nothing."""
        self.stop()
        chain = AdapterChain.of(patcher)
        self._owner = weakref.ref(patcher)
        try:
            _, prepared = self.split(patcher, chain)
            self._mount(prepared)
            if not self._is_clip and any(layer.quantized for layer in prepared.model.layers):
                self.graft.settings = chain.settings  # starts the capture, if one is wanted
        except BaseException:
            self.stop()
            raise

    def follow_schedules(self, patcher: Any, step: int, steps: int) -> None:
        chain = AdapterChain.of(patcher)
        prepared = self.graft.prepare(chain.request(step, steps), keep_calibration=True)
        self._mount(patches.split(prepared, patcher, chain.is_scheduled)[1])

    def finish(self, patcher: Any) -> None:
        """End the owner's run, and show on its nodes what the run has found."""
        chain, prepared = AdapterChain.of(patcher), self._mounted
        try:
            if prepared is not None and not self._is_clip:
                status.send_run(chain, prepared, self.graft, self._warnings)
        finally:
            self.stop()

    def stop(self) -> None:
        if self._owner is None:
            return
        self._owner = self._mounted = None
        direct_reads.allow_direct_reads(filter(None, (reference() for reference in self._flagged)))
        self._flagged = []
        self.graft.settings = self._at_rest(self.graft.settings)
        self.graft.apply({})

    def _mount(self, prepared: PreparedRequest) -> None:
        report = self.graft.mount(replace(prepared, warnings=()))  # the nodes have shown those
        self._warnings = report.warnings
        if self._mounted is None or prepared.plan is not self._mounted.plan:
            modules = (each.layer.module for each in prepared.plan.layers if each.stack)
            self._flagged += map(weakref.ref, direct_reads.force_forward(modules))
        self._mounted = prepared

    def _at_rest(self, settings: Settings) -> Settings:
        """Text encoders run once for each prompt, which is too seldom to calibrate them."""
        return replace(
            settings, capture=False, accelerate=False, calibration="off" if self._is_clip else settings.calibration
        )


def _first_component(patcher: Any) -> nn.Module:
    return next(iter(component_modules(patcher).values()))
