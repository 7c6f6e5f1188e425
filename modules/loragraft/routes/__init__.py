"""The `Layer` and `Route` protocols, and what carries terms on any layer: interception, the branch, the stack."""
