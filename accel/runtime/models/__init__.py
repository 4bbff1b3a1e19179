"""Driving unmodified transformers models with packed tokens and accel's plans."""
