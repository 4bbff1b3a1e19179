"""Choosing a backend: by name, by the platform's order, or by measured speed."""
