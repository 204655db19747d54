# MulDiP-Net with all four source problems, sized for two CPU cores. See docs/results.md.
source: ${UNIV_RAY_DATA}/tiny-imagenet-200
targets:
  - ${UNIV_RAY_DATA}/voc2007
  - ${UNIV_RAY_DATA}/caltech101
  - ${UNIV_RAY_DATA}/flowers102
  - ${UNIV_RAY_DATA}/cub200
  - ${UNIV_RAY_DATA}/scene15
  - ${UNIV_RAY_DATA}/dtd
  - ${UNIV_RAY_DATA}/eurosat
out: runs/tiny-imagenet
methods: [reference, ensemble, mucale, muldip]
hierarchy:
  groups: ${UNIV_RAY_DATA}/hierarchy/ilsvrc_basic_level.txt
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
image_size: 32
train:
  epochs: 3
fsft:
  epochs: 1
