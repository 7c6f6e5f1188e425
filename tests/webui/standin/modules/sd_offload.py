"""Balanced offload's budget. SD.Next makes the hook only once that mode is on, and the stand-in never offloads."""

offload_hook_instance = None
