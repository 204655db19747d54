# The same comparison with a ResNet-50 on two GPUs for each network. It has not been run.
source: ${UNIV_RAY_DATA}/imagenet
targets:  # Folders of any layout in docs/data.md; a class folder for each class will do.
  - ${UNIV_RAY_DATA}/voc2007
  - ${UNIV_RAY_DATA}/voc2012
  - ${UNIV_RAY_DATA}/caltech101
  - ${UNIV_RAY_DATA}/caltech256
  - ${UNIV_RAY_DATA}/nus-wide-object
  - ${UNIV_RAY_DATA}/mit67
  - ${UNIV_RAY_DATA}/stanford-actions
  - ${UNIV_RAY_DATA}/cub200
  - ${UNIV_RAY_DATA}/stanford-cars
  - ${UNIV_RAY_DATA}/flowers102
out: runs/imagenet-resnet50
methods: [reference, ensemble, muldip, best, distilled]
hierarchy:
  groups: ${UNIV_RAY_DATA}/hierarchy/ilsvrc_basic_level.txt
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
  level: 7
clusters: 100
train:
  backbone: timm/resnet50
  epochs: 90
  batch_size: 512
  optimizer: sgd
  learning_rate: 0.2
  weight_decay: 0.0001
fsft:
  epochs: 20
resources:
  gpu: true
  workers: 2
