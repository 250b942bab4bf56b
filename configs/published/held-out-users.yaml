# New users on MovieLens-1M: a fifth of the users is held out of training. Each is scored from 80% of
# their items, by fold-in for the factor models, and evaluated on the rest.
data: {dataset: ml-1m, min_rating: 4, min_user_items: 10, min_item_users: 10}
split: {method: held-out-users, test: 0.2, validation: 0.2, history: 0.8}
metrics: [ndcg@10, recall@20]
tune: {trials: 8}
runs: 3
baseline: bpr
rankers:
  - popularity
  - item-knn
  - ease
  - ease-dan
  - {ranker: ials, params: {factors: 64}}
  - {ranker: bpr, params: {factors: 64, epochs: 100}}
  - {ranker: bpr-dns, params: {factors: 64, epochs: 60}}
