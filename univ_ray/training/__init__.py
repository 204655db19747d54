"""The training stage and its loop: the data, the losses, what is trainable, and the optimisers."""
