# Two pretrained models and their fusion. The targets have 64 pixels, so the models see 98 and
# not their own 224, which takes a fifth of the time.
models:
  - timm/resnet18.a1_in1k@98
  - facebook/dinov2-small@98
  - timm/resnet18.a1_in1k@98+facebook/dinov2-small@98
targets:
  - ${UNIV_RAY_DATA}/voc2007
  - ${UNIV_RAY_DATA}/caltech101
  - ${UNIV_RAY_DATA}/flowers102
  - ${UNIV_RAY_DATA}/cub200
  - ${UNIV_RAY_DATA}/scene15
  - ${UNIV_RAY_DATA}/dtd
  - ${UNIV_RAY_DATA}/eurosat
out: runs/transfer-pretrained
