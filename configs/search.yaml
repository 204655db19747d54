# A search over lambda, rho, alpha and the cluster count, on a small source.
source: ${UNIV_RAY_DATA}/caltech101
targets:
  - ${UNIV_RAY_DATA}/scene15
  - ${UNIV_RAY_DATA}/eurosat
out: runs/search
methods: muldip
train:
  epochs: 4
probe:
  protocol: w-ovr
search:
  over: [lambda, rho, alpha, clusters]
  trials: 8
