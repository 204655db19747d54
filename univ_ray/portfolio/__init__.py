"""`univ-ray fit`: a portfolio of candidates from pretrained models, tried within a time budget."""
