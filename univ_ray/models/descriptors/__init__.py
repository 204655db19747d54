"""Bags of visual words and Fisher vectors, as networks."""
