"""Our own kernels, and the host code that deals work out to them."""
