"""Images described by named concepts: banks of detectors, and sparse signatures."""
