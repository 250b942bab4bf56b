name: example
data:
  dataset: synthetic    # or ml-1m, or `path:` with a file of your own
tune: {trials: 6}       # the same budget for every ranker
baseline: item-knn
rankers:
  - popularity
  - item-knn
  - ranker: example
