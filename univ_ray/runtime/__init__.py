"""Stages, the resource plan and the scheduler. Only this package talks to Ray."""
