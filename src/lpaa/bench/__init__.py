"""Attacks over data sets, and their scores."""
