"""What all jobs share: planning a comparison, running its stages, and recording it."""
