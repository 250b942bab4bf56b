# Pointwise, pairwise and listwise losses on the same model with 64 factors, with an equal tuning
# budget. The epochs and the sample and list sizes are fixed, to limit the time of a trial.
datasets:
  - {name: ml-1m, data: {dataset: ml-1m, min_rating: 4, min_user_items: 10, min_item_users: 10}}
  - {name: lastfm, data: {dataset: lastfm}}
metrics: [ndcg@10, recall@10, auc]
tune: {trials: 8}
runs: 3
baseline: bpr
rankers:
  - popularity
  - {ranker: ials, params: {factors: 64}}
  - {ranker: logistic-mf, params: {factors: 64, epochs: 60, negatives: 4}}
  - {ranker: bpr, params: {factors: 64, epochs: 150}}
  - {ranker: bpr-dns, params: {factors: 64, epochs: 60}}
  - {ranker: warp, params: {factors: 64, epochs: 60, max_draws: 20}}
  - {ranker: softmax-mf, params: {factors: 64, epochs: 60, negatives: 8}}
  - {ranker: listmle, params: {factors: 64, epochs: 60, negatives: 16, positives: 4}}
  - {ranker: lambdarank, params: {factors: 64, epochs: 60, negatives: 8, positives: 2}}
