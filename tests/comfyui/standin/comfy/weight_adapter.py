class WeightAdapterBase:
    """A patch. Dynamic VRAM makes another as `type(patch)(patch.loaded_keys, weights)`, with copies of its tensors."""
