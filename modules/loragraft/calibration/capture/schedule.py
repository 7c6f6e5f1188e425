"""When an automatic capture samples a layer, when a layer's hook is on, and when it has seen enough."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from torch import Tensor

from loragraft.calibration.capture.buffers import HostCopy
from loragraft.calibration.capture.inputs import LayerInput
from loragraft.routes.base import Mount

FORWARDS = 48
"""The quota of denoiser forwards."""
MAX_FORWARDS = 4 * FORWARDS
"""The most forwards that a capture takes, to see a long schedule's last timesteps or to wait for a second denoiser."""
TOKENS = 65_536
"""The quota of a layer's tokens."""
WANTED_ROWS = 2048
"""A layer with small inputs is sampled often enough to give this many rows in all."""
MIN_RATE = 1 / 6
"""The smallest fraction of a layer's calls that is sampled."""
GOLDEN = 0.6180339887498949


def sampling_plan(rows: int, accelerated: bool) -> tuple[float, int]:
    """The fraction of a layer's calls to sample, and the most rows to take from one. They keep it within TOKENS.

    A CPU pays for rows, so it takes a few from every call. An accelerator pays for kernel launches, so it takes many
    from a few calls, unless the input is too small for that.
    """
    rate = min(1.0, max(MIN_RATE, WANTED_ROWS / FORWARDS / rows)) if accelerated else 1.0
    return rate, int(0.75 * TOKENS / MAX_FORWARDS / rate)  # a batch's items round up


def threshold(call: int) -> float:
    """A layer's `call`-th call is sampled if its rate is above this.

    The golden ratio spreads the samples evenly over any period: a CFG pair, or a schedule of any length. From this
    start, the lowest rate gets the first forward, and every step of a schedule of 2, 3 or 4.
    """
    return ((call - 1) * GOLDEN + 0.01) % 1


class ForwardCounter:
    """Counts a denoiser's forwards from its layers' calls, and tells the capture when there have been enough.

    A hook on the denoiser itself would not do, since a caller may run its blocks directly. Some layers run twice a
    forward, and some are skipped by a step cache or never run, so the majority decides.
    """

    def __init__(self, layers: int, resumed: int = 0) -> None:
        self.layers = layers
        self.resumed = resumed
        self.calls = 0  # forwards of this capture, without the resumed ones
        self._reached: Counter[int] = Counter()  # how many layers have had at least so many calls
        self._timesteps: list[HostCopy] = []

    def count_call(self, call: int) -> bool:
        """A layer has had its `call`-th call. True if that ends a forward."""
        self._reached[call] += 1
        reached, seen, before = self._reached[call], self._reached[1], self.calls
        # While few of the layers have run, this may still be the first forward, looping over one of them.
        settled = call > 1 and (2 * seen > self.layers or call > FORWARDS)
        if reached == self.layers or (settled and reached == seen):
            self.calls = max(before, call)
        elif (settled and 2 * reached > seen) or (call > MAX_FORWARDS and 8 * reached >= seen):
            self.calls = max(before, call - 1)
        return self.calls > before

    def drop_layer(self, calls: int) -> None:
        """A layer that has had so many calls is counted no longer."""
        self.layers -= 1
        self._reached.subtract(range(1, calls + 1))

    @property
    def forwards(self) -> int:
        return self.resumed + self.calls

    @property
    def at_limit(self) -> bool:
        return self.forwards >= MAX_FORWARDS

    @property
    def complete(self) -> bool:
        return self.at_limit or (self.calls > 0 and self.forwards >= FORWARDS and not self._mid_schedule())

    def note_timestep(self, timestep: Tensor) -> None:
        """Keep the timestep of a forward. Until the quota is near, a few are enough to show a second generation."""
        if self.forwards < FORWARDS - 3 and threshold(self.forwards + 1) >= MIN_RATE and self._timesteps:
            return
        if len(self._timesteps) < MAX_FORWARDS and not timestep.is_meta and timestep.numel():
            timestep = timestep.detach()
            if self._timesteps:
                self._timesteps[-1].unpin()
            # CUDA would stall the first step to load the kernel of amax.
            self._timesteps.append(HostCopy(timestep if timestep.is_cuda else timestep.amax()))

    def _mid_schedule(self) -> bool:
        """Whether all forwards so far were the early steps of one generation, as with 50 steps of true CFG."""
        steps = [float(transfer.wait().amax()) for transfer in self._timesteps if transfer.arrived()]
        descending = all(earlier >= later for earlier, later in pairwise(steps))
        return bool(steps) and descending and steps[0] > steps[-1] > 0.1 * steps[0]


class HookScheduler:
    """Keeps a denoiser's hooks on only for the forwards that sample their layers. A capture has one for each denoiser.

    On a fast card a step waits for Python, and merely counting each layer's calls costs several percent of it. Of the
    layers that are sampled now and then, three stay hooked to count forwards. Compiled layers are left as they are,
    since a change of hooks would compile their graph again.
    """

    def __init__(self, hooks: dict[LayerInput, Mount], resumed: int) -> None:
        self.counter = ForwardCounter(len(hooks), resumed)
        self.forward = 0  # forwards so far, those that a step cache cut short included; 0 until `begin`
        self._hooks = hooks
        self._intermittent: list[LayerInput] = []  # the layers that only some forwards sample
        # The layers to be sampled next, each with its number of calls when it became due.
        self._due: dict[LayerInput, int] = {}

    def unhook(self, source: LayerInput) -> None:
        """Take a hook off for good, because another layer is measured in this one's stead."""
        if source.compiled or source not in self._hooks:
            return
        self._hooks.pop(source).remove()
        self._stop_counting(source)

    def begin(self, last: LayerInput) -> None:
        """Start switching hooks, once shared inputs are known. `last` is the layer whose call ended the forward."""
        calls = self.counter.calls
        once_a_forward = [source for source in self._hooks if calls <= source.calls <= calls + 1]
        intermittent = [
            source
            for source in once_a_forward
            if source.rate < 1 and not source.compiled and source.shares_with is None
        ]
        if not intermittent:
            return
        counting = {last, intermittent[len(intermittent) // 3], intermittent[2 * len(intermittent) // 3]}
        for source in self._hooks.keys() - counting:
            self._stop_counting(source)
        self._intermittent = intermittent
        self._due = dict.fromkeys(intermittent, 0)
        self._switch_hooks(calls)

    def advance(self, counted: LayerInput) -> None:
        """After a counted layer's call. While a step cache skips most of those, the count stands, but this goes on."""
        forward = max(self.counter.calls, counted.calls - 1)
        if forward > self.forward:
            self._switch_hooks(forward)

    def close(self) -> None:
        """Forget the hooks: they lead back to the capture, and a cycle would keep its sums on the GPU."""
        self._hooks.clear()

    def _switch_hooks(self, forward: int) -> None:
        """Hook the layers whose next call is to be sampled, and unhook the others."""
        self.forward = forward
        due = self._due
        next_threshold = threshold(self.counter.resumed + forward + 1)
        for source in self._intermittent:
            if source.compiled or due.get(source) == source.calls:  # one that a step cache has skipped stays due
                continue
            source.missed = forward - source.calls
            hooked = due.pop(source, None) is not None
            wanted = next_threshold < source.rate
            if wanted:
                due[source] = source.calls
            if wanted == hooked or source.counted:
                continue
            hook = self._hooks.get(source)
            if hook is not None:
                (hook.install if wanted else hook.remove)()

    def _stop_counting(self, source: LayerInput) -> None:
        if source.counted:
            source.counted = False
            self.counter.drop_layer(source.calls)
