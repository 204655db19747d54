# The thesis's set-up: AlexNet on four source problems, and its ten targets.
# It has not been run at this size: docs/clusters.md estimates what it needs.
# The thesis mostly trains on 483 of these classes, and gives no number of epochs.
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
out: runs/imagenet
methods: [reference, ensemble, mucale, muldip]
hierarchy:
  groups: ${UNIV_RAY_DATA}/hierarchy/ilsvrc_basic_level.txt
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
  level: 7
clusters: 100
train:
  backbone: torchvision/alexnet
  epochs: 90
  batch_size: 256
  optimizer: sgd
  learning_rate: 0.01
  weight_decay: 0.0005
  label_smoothing: 0
fsft:
  alpha: 0.1
