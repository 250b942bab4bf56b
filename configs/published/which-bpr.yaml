# Five implementations of BPR with 64 factors, the same evaluator and an equal tuning budget, and
# bpr-dns for comparison. Every library's defaults and ranges were chosen on this validation set.
# The other libraries are reproducible only with --job-threads 1.
data: {dataset: ml-1m, min_rating: 4, min_user_items: 10, min_item_users: 10}
metrics: [ndcg@10, recall@10, auc]
tune: {trials: 4}
runs: 1
baseline: bpr
rankers:
  - popularity
  - {ranker: bpr, params: {factors: 64}}
  - {ranker: bpr, label: bpr (torch), params: {factors: 64, backend: torch}}
  - {ranker: bpr-dns, params: {factors: 64}}
  - {ranker: implicit-bpr, params: {factors: 64}}
  - {ranker: cornac-bpr, params: {factors: 64}}
  - {ranker: lightfm-bpr, params: {factors: 64}}
