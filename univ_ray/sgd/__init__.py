"""`linear`: classifiers by SGD, on features that need not fit in memory."""
