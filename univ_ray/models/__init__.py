"""Representations: resolving a name, reading out, fusing, extracting, saving and exporting."""
