"""The inference runtimes, each implementing the `Runner` or `Engine` protocol. `registry.py` creates them by name."""
