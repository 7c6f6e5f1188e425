"""The fused route and its Triton kernels, and the kernels of the capture. Nothing here knows a quantizer.

`route` decides and `forward` runs; `codes` is what a quantizer tells them. `launch` starts `weight`, `strips`, `matmul`
and `sketch`, and `decoders` holds all the Triton code that depends on a format.
"""
