# Two pretrained models and their fusion. DINOv2 sees 140 pixels, not its own 224, which takes
# two fifths of the time. See docs/results.md.
models:
  - timm/resnet18.a1_in1k
  - facebook/dinov2-small@140
  - timm/resnet18.a1_in1k+facebook/dinov2-small@140
targets:
  - ${UNIV_RAY_DATA}/voc2007
  - ${UNIV_RAY_DATA}/caltech101
  - ${UNIV_RAY_DATA}/flowers102
  - ${UNIV_RAY_DATA}/cub200
  - ${UNIV_RAY_DATA}/scene15
  - ${UNIV_RAY_DATA}/dtd
  - ${UNIV_RAY_DATA}/eurosat
out: runs/transfer-pretrained
