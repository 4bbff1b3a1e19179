"""Dividing a step's attention among the CTAs of any chip."""
