"""The former name of TargetRows, until its callers have moved."""

from loragraft.adapters.target_rows import TargetRows

Target = TargetRows
