"""Layers over the runtime, each of which lets another library's engine use ktir."""
