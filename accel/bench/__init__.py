"""Timing attention: for `accel bench` and `accel tune`."""
