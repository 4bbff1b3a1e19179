"""Long runs on a device: `python -m tests.soak` and `python -m tests.soak.memory`."""
