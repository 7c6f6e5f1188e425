"""Learning what a model's layers are fed, so that compression keeps what matters: capture, statistics, store."""

from loragraft.calibration.calibrator import Calibrator
from loragraft.calibration.files import CalibrationError
from loragraft.calibration.record import Calibration, weighting_for
from loragraft.calibration.status import Status

__all__ = ["Calibration", "CalibrationError", "Calibrator", "Status", "weighting_for"]
