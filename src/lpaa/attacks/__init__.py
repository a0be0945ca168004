"""Attacks as frozen values: parts, the one loop that runs them, and recipes."""
