"""The `ktir` and `ktdp` dialects, their verifiers, and upstream KTIR's text syntax."""
