"""The default platform."""
