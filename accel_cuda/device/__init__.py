"""The cards of this machine and its kernel packages, and presets for other machines."""
