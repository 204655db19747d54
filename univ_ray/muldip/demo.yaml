# The demo. Its data is made on the first run from what the dependencies ship: the digits are
# real handwriting from scikit-learn, and all else is drawn with matplotlib's fonts.
source: demo:glyphs
targets: [demo:digits, demo:greek, demo:symbols]
out: runs/demo
hierarchy:
  groups: demo:glyphs/letters.csv
groupings: [categorical]  # Each further one is three more networks to train.
train:
  epochs: 3
  flip: false  # A mirrored letter is another letter.
