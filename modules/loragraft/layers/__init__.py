"""A model's layers, one kind per quantizer, behind one small protocol."""
