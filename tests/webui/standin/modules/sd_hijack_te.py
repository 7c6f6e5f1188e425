from types import SimpleNamespace

prompt_cache = SimpleNamespace(cache={})  # keyed on the text alone
