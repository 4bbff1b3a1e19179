"""Every architecture of transformers and diffusers, built tiny and run with and without accel."""
