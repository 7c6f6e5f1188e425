"""The file suffixes that the library reads, in lower case, for whatever searches a folder for adapters."""

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
ADAPTER_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
