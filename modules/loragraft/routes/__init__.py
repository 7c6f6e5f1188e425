"""The ways in which a layer can carry terms: beside it (branch), in its own channel (fold), or in one kernel (fused)."""
