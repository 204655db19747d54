"""Backbones, the training loop and fusion, in plain torch."""
