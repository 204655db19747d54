# A bank of Tiny ImageNet's classes and their WordNet ancestors.
source: ${UNIV_RAY_DATA}/tiny-imagenet-200
models: timm/resnet18.a1_in1k@96  # The shared images have 64 pixels.
targets: ${UNIV_RAY_DATA}/voc2007
out: runs/semantic-voc
methods: [backbone, dense, topk, cbs, lsf, clsf, dcl]
hierarchy:
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
  class_nodes: configs/voc-wordnet.csv  # model-labelled
