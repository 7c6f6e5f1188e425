"""Measuring what each layer is fed while the model runs, without changing a result or waiting for the GPU.

A hook on each linear and convolution shows us its input x, as rows: tokens, or a convolution's patches. For each layer
we add up Σ x² per channel, the number of rows, and a 64-column random sketch of xᵀx. At the end these running sums
become the layer's `Statistic`. No large input is kept.

A manual capture (`graft.calibrating()`) takes every row of every call. An automatic one runs during a user's first
generations, ends after about 48 denoiser forwards, and must not slow them. So it does less, in four ways:

1. It samples: some of a layer's calls, spread over timesteps and CFG passes, and every n-th row of those.
2. Layers with the same input, as q, k and v, are measured once and share the statistic.
3. Inputs of a few rows, as to modulation layers, are only copied to the host, and summed there at the end.
4. A layer's hook is taken off for the forwards that don't sample it. Three layers keep theirs, to count forwards.

capture      `Capture`: installs the hooks, and decides what to do with each call
hooks        getting a module's input, also from inside a compiled graph
inputs       each layer's state, its input as rows, and which layers share an input (2)
replay       layers whose inputs no hook can see, and that are run again on a few tokens
schedule     which calls are sampled (1), counting forwards, and which hooks are on (4)
accumulator  from a call's rows to its layer's sums, and from those to statistics; small inputs (3)
sketch       the arithmetic of the sums
buffers      the memory that holds the sums, on the GPU, or on the host under offload or when memory is short

What runs for each call of a layer is kept short, and its helpers few: on a fast card a step waits for Python.
"""

from loragraft.calibration.capture.capture import Capture

__all__ = ["Capture"]
