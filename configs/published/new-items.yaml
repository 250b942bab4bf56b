# New items on citeulike-t (Wang, Chen and Li, IJCAI 2013): a fifth of the articles is held out, and
# ranked from its words alone. Each ranker gets one search of eight trials. The content rankers' fixed
# values are the best of a few settings on the validation items.
# interactions.csv has the columns user and item. items.csv.gz has item and text, in which each of
# the article's words occurs as often as the data set counts it.
data:
  path: citeulike-t/interactions.csv
  item_features: {path: citeulike-t/items.csv.gz, text: [text]}
split: {method: held-out-items, test: 0.2, validation: 0.2}
metrics: [ndcg@20, recall@20]
tune: {trials: 8}
runs: 1
rankers:
  - random
  - ranker: content-knn
    label: smoothed knn
    params: {idf_power: 0.3, length_power: 0.2, density_power: 0.7, smoothing: 2}
  - {ranker: content-ridge, params: {idf_power: -0.3, tolerance: 0.03}}
  - ranker: content-ridge
    label: smoothed ridge
    params: {idf_power: -0.3, tolerance: 0.03, smoothing: 6}
  - {ranker: blend, params: {rankers: [smoothed knn, smoothed ridge]}}
  - {ranker: hybrid-bpr, params: {factors: 64, epochs: 30}}
  - ranker: lightfm-warp  # needs plugins/lightfm
    params: {factors: 64, epochs: 30, features: true}
    optional: true
