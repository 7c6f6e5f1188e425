"""How a layer carries terms: beside it (branch), in its own channel (fold), or in one kernel (fused)."""
