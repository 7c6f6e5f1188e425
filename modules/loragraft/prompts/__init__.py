"""The grammar of `<lora:name:0.8>` tags, which every shell shares, and block weights."""
