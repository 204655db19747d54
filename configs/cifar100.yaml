# CIFAR-100 and its 20 superclasses. torchvision downloads all the data on the first run.
source: torchvision:CIFAR100
targets:
  - torchvision:CIFAR10
  - torchvision:Caltech101
  - torchvision:Flowers102
  - torchvision:DTD
  - torchvision:VOC2007
out: runs/cifar100
hierarchy:
  groups: torchvision:CIFAR100/superclasses.csv
image_size: 32
train:
  epochs: 10
