"""`semantic` and `describe`: concept detectors, and sparse signatures of their scores."""
