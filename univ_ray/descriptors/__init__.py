"""Hand-made image descriptors: bags of words and Fisher vectors."""
