"""The backends that every platform can use."""
