"""Gradients of a model at many points: all that knows batches, devices and precision."""
