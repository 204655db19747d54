# Akata's comparison of objectives, on ready features. See docs/results.md.
# For her descriptors, give a folder of images: --target FOLDER --model bow fisher:words=8
targets:
  - ${UNIV_RAY_DATA}/features/cub200.parquet
  - ${UNIV_RAY_DATA}/features/awa.parquet
out: runs/objectives
methods: [u-ovr, w-ovr, mul, rnk, war, "w-ovr:pq=8"]
probe:
  step: [0.1, 0.5, 2.5]
  patience: 2
  epochs: 20
