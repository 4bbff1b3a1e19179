"""Attention on Ascend: one file per operator family, and what they share."""
