# Akata's comparisons on Animals with Attributes, on its 40/10 split. See docs/results.md.
targets: ${UNIV_RAY_DATA}/features/awa.parquet
attributes: ${UNIV_RAY_DATA}/awa
hierarchy:
  is_a: ${UNIV_RAY_DATA}/hierarchy/wordnet.is_a.txt
  names: ${UNIV_RAY_DATA}/hierarchy/words.txt
  class_nodes: configs/awa-wordnet.csv
out: runs/zeroshot-awa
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
