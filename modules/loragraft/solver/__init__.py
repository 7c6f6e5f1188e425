"""Activation-weighted SVD.

For a delta D and inputs with second moment C = S·Sᵀ, the rank-r stand-in with the least output error is

    up = the top r left singular vectors of D·S,    down = upᵀ·D

No inverse of S is taken, so dead channels and outliers can't blow up.

`driver.py` takes the problems and hands them to `batched.py` (GPU, bfloat16) or `single.py` (float32). Both run
`subspace.py` on a `DeltaBatch` and a `SecondMomentBatch`.
"""

from loragraft.solver.driver import solve, solve_stream
from loragraft.solver.problem import Problem, Solution
from loragraft.solver.truncation import leading, strongest, weighted

__all__ = ["Problem", "Solution", "leading", "solve", "solve_stream", "strongest", "weighted"]
