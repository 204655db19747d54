"""The training loop, its losses, optimisers and augmentation, and the stage that runs it."""

# Of a batch, for batch normalisation to go by one worker's own (Goyal et al., 2017).
IMAGES_PER_WORKER = 32
