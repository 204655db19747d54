# Akata's comparison of objectives. docs/results.md has the command, with its models and target.
out: runs/objectives
methods:
  [u-ovr, w-ovr, mul, rnk, war, "w-ovr:rho=0.01", "w-ovr:rho=0.03", "w-ovr:rho=0.3", "w-ovr:pq=8"]
probe:
  step: [0.1, 0.5, 2.5]
  patience: 2
  epochs: 20
