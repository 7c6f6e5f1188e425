"""The WebUIs that loragraft plugs into, one folder each."""
