# The built-in methods that best.yaml leaves out, on one seed and a short schedule.
source: ${UNIV_RAY_DATA}/tiny-imagenet-200
targets:
  - ${UNIV_RAY_DATA}/voc2007
  - ${UNIV_RAY_DATA}/caltech101
  - ${UNIV_RAY_DATA}/flowers102
  - ${UNIV_RAY_DATA}/cub200
  - ${UNIV_RAY_DATA}/scene15
  - ${UNIV_RAY_DATA}/dtd
  - ${UNIV_RAY_DATA}/eurosat
extra: demo:glyphs
out: runs/every-method
methods:
  [reference, ensemble, mucale, muldip, splitting, categorical, superordinate, hierarchical,
   clustering, names, random, finer, adding, adding-generic, multi-task, multi-label, recursive,
   fsft, frozen, sft, growbrain, growbrain-deeper, ftdg, readout, reduced]
groupings: [categorical, hierarchical, clustering]
hierarchy:
  groups: ${UNIV_RAY_DATA}/hierarchy/ilsvrc_basic_level.txt
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
  super_nodes: configs/wordnet-superordinate.txt  # model-labelled
  extra_groups: demo:glyphs/letters.csv
image_size: 32
train:
  epochs: 3
fsft:
  epochs: 1
