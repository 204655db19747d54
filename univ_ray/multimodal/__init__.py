"""One space for images and captions: NAMRank, and what it is compared with."""
