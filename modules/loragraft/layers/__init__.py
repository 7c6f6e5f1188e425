"""One file or folder per quantizer, each with its `Layer` subclass and its own routes; and their discovery."""
