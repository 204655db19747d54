"""`univ-ray fit`: the best representation that a time budget allows, from pretrained models."""
