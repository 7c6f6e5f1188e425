"""Learning what a model's layers are fed, so that compression keeps what matters.

calibrator   one model's calibration from load to unload; the way in for everyone else
statistics   what is kept of each layer's inputs, and the weighting made from it
file         the stored format
store        a checkpoint's files in the data folder
fingerprint  which checkpoint a model is; svd_signature adds what a hash can't tell
capture/     measuring the inputs while the model runs
background   finishing and writing a capture off the generation's thread
prompts      what to generate when calibrating ahead of time
"""

from loragraft.calibration.calibrator import Calibrator, CaptureSession, Status
from loragraft.calibration.file import CalibrationError
from loragraft.calibration.statistics import Calibration, weighting_for

__all__ = ["Calibration", "CalibrationError", "Calibrator", "CaptureSession", "Status", "weighting_for"]
