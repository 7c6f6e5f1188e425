"""The fused route and its Triton kernels, and the kernels of the capture. Nothing here imports a quantizer.

`route` decides and `forward` runs; `codes` is what a quantizer tells them. `launch` starts `weight`, `strips`,
`vector`, `matmul`, `mix` and `sketch`. `decoders`, `gguf_blocks` and `rotation` hold all that depends on a format.
"""
