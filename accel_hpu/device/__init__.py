"""The cards, and Intel's software for them."""
