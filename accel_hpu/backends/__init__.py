"""Attention on Gaudi."""
