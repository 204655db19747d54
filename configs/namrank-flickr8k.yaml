# Flickr8k's official split, on ready features. See docs/results.md.
targets: ${UNIV_RAY_DATA}/features/flickr8k.parquet
captions: ${UNIV_RAY_DATA}/flickr8k/Flickr8k_text/Flickr8k.token.txt
out: runs/namrank-flickr8k
methods: [ranking, namrank]
