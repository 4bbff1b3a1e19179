"""The platform interface, and finding the platform of this machine."""
