"""The earlier name of `supports_out_dtype`, which calibration still imports."""

from loragraft.solver.precision import supports_out_dtype

widens = supports_out_dtype
