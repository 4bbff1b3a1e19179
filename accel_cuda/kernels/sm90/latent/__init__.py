"""Latent (MLA) attention on Hopper, over all keys or over the top k."""
