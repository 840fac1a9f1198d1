"""The `ktir` dialect and upstream's, their verifiers, and upstream KTIR's text syntax."""
