"""What the adapters of other people's kernels share."""
