"""What writes a LoRA file: export and restore."""
