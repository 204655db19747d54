# Akata's comparisons on CUB, on its 150/50 split. See docs/results.md.
targets: ${UNIV_RAY_DATA}/features/cub200.parquet
attributes: ${UNIV_RAY_DATA}/cub200
hierarchy:
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
  under: n01503061  # bird
out: runs/zeroshot-cub
methods:
  - ale
  - ale-binary
  - ale:objective=mul
  - ale:objective=ridge
  - dap
  - hle
  - ahle-early
  - ahle-late
  - text
  - ale:dimensions=10
  - ale:dimensions=20
  - ale:dimensions=10:shorten=sample
  - ale:dimensions=20:shorten=sample
