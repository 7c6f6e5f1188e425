"""The nodes for ComfyUI. Unless a comment says otherwise, a quirk is that of ComfyUI 0.33.

ComfyUI passes a model from node to node as a patcher. Its clones share one module, so a node changes no layer:
it stores a `chain` of adapters on a clone, and gives the float layers' share to ComfyUI as `patches`. The rest is
mounted by the module's `session`, for as long as that clone samples or encodes; `callbacks` say when that is.
"""
