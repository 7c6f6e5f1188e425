"""Activation-weighted SVD.

For a delta D and inputs with second moment C = S·Sᵀ, the rank-r stand-in with the least output error is

    up = the top r left singular vectors of D·S,    down = upᵀ·D

No inverse of S is taken, so dead channels and outliers can't blow up.
"""

from loragraft.solver.problem import Problem, Solution
from loragraft.solver.schedule import batch_size, solve

__all__ = ["Problem", "Solution", "batch_size", "solve"]
