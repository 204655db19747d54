# The built-in methods. A config's `recipes` has the same form; docs/methods.md explains the steps.

reference:
  about: One network on the original labels.
ensemble:
  about: As many networks as there are source problems, all on the original labels.
  control_of: mucale

# Fusions
mucale:
  about: One network for each source problem (MuCaLe-Net).
  problems: [original, groupings]
muldip:
  about: One network for each source problem, each after FSFT.
  problems: [original, groupings]
  then: fsft
splitting:
  about: One network for each of several disjoint parts of the classes (ISM).
  problems: parts

# One network on other labels
categorical:
  about: One network on the basic-level categories.
  problems: categorical
superordinate:
  about: One network on the superordinate categories.
  problems: superordinate
hierarchical:
  about: One network on one level of the hierarchy (WhatMakes).
  problems: hierarchical
clustering:
  about: One network on clusters of classes that look alike (AMECON).
  problems: clustering
names:
  about: One network on clusters of classes whose names mean alike.
  problems: names
random:
  about: One network on random groups of classes.
  problems: random
finer:
  about: One network on clusters within each class.
  problems: finer
adding:
  about: One network on the original classes and those of a second data set.
  problems: added
adding-generic:
  about: One network on the original classes and groups of a second data set's.
  problems: added-generic
multi-task:
  about: One network with a softmax loss for each source problem.
  problems: [original, groupings]
  joint: softmax
multi-label:
  about: One network with one sigmoid layer over the labels of all the source problems.
  problems: [original, groupings]
  joint: sigmoid

# A second phase
recursive:
  about: One network on the categories, and then on the original labels.
  problems: categorical
  then: original
  alpha: 1
  epochs: all
fsft:
  about: The reference, with its last layers trained again (FSFT).
  then: fsft
frozen:
  about: FSFT with the kept layers frozen.
  then: fsft
  alpha: 0
sft:
  about: FSFT with the kept layers at the full learning rate (self fine-tuning).
  then: fsft
  alpha: 1
growbrain:
  about: The reference, fine-tuned with a wider last layer (GrowBrain-WA).
  then: grow
growbrain-deeper:
  about: The reference, fine-tuned with its last two layers wider (GrowBrain-RWA).
  then: grow-deeper
ftdg:
  about: The reference, fine-tuned on selected classes (FTDG).
  then: selected

# Beyond the thesis
readout:
  about: The reference's features from several layers, averaged with the mirrored image's.
  readout: true
reduced:
  about: Those multi-layer features, reduced to the reference's width.
  readout: true
  reduce: reference
best:
  about: A network on the images and one on recoloured images, with multi-layer features.
  problems: [original, recoloured]
  readout: true
best-control:
  about: Seeds of the reference at the training cost of best, with multi-layer features too.
  control_of: best
distilled:
  about: One student of the networks of best, with multi-layer features at the reference's width.
  problems: [original, recoloured]
  distil: true
  readout: true
  reduce: reference

# From pretrained weights, at their width and inference cost
top:
  about: The pretrained network, averaged with a copy whose top blocks are fine-tuned on the original labels.
  top: true
merged-tops:
  about: The pretrained network, averaged with a partly fine-tuned copy for each source problem.
  problems: [original, groupings]
  top: true
merged-tops-control:
  about: As many partly fine-tuned copies, all on the original labels.
  control_of: merged-tops

# From pretrained weights, by the fine-tuning of `fit`
finetuned:
  about: The pretrained network, fine-tuned whole on the original labels.
  finetune: all
muldip-finetuned:
  about: A fine-tuned copy of the pretrained network for each source problem, fused.
  problems: [original, groupings]
  finetune: all
muldip-finetuned-control:
  about: As many fine-tuned copies, all on the original labels.
  control_of: muldip-finetuned
