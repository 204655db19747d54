"""Metrics, transfer protocols and universality scores."""
