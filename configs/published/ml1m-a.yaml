# All families on MovieLens-1M, with the protocol of Anelli et al., "Top-N Recommendation
# Algorithms: A Quest for the State-of-the-Art", UMAP 2022. The parameters that determine the time
# of a trial are fixed. A `search` is centred on the best values of an earlier search on the same
# validation set, as the defaults of the other learned rankers are.
data: {dataset: ml-1m, min_rating: 4, min_user_items: 10, min_item_users: 10}
split: {method: random, test: 0.2}
metrics: [ndcg@10, recall@10, recall@20, auc]
tune: {trials: 8}
runs: 3
baseline: bpr
rankers:
  - popularity
  - item-knn
  - user-knn
  - rp3beta
  - slim
  - ease
  - pure-svd
  - ranker: gf-cf
    label: gf-cf (chebyshev)
    params: {filter: chebyshev}
    search:
      factors: {low: 50, high: 180, log: true}
      alpha: {low: 0.8, high: 1.8}
      beta: {low: 0.2, high: 0.4}
      phi: {low: 3.5, high: 14, log: true}
  - {ranker: ials, params: {factors: 128}}
  - {ranker: bpr, params: {factors: 128, epochs: 200}}
  - {ranker: bpr-dns, params: {factors: 128, epochs: 60}}
  - {ranker: softmax-mf, params: {factors: 128, epochs: 50, negatives: 8}}
  - {ranker: bsl-mf, params: {factors: 128, epochs: 10, negatives: 200}}
  - ranker: logistic-mf
    params: {factors: 128, epochs: 50, negatives: 8}
    search:
      learning_rate: {low: 0.03, high: 0.1, log: true}
      user_regularization: {low: 0.06, high: 0.14, log: true}
      positive_regularization: {low: 0.008, high: 0.04, log: true}
      negative_regularization: {low: 0.07, high: 0.2, log: true}
  - ranker: warp
    params: {factors: 128, epochs: 50, max_draws: 20}
    search:
      learning_rate: {low: 0.02, high: 0.07, log: true}
      user_regularization: {low: 0.035, high: 0.08, log: true}
      positive_regularization: {low: 0.02, high: 0.1, log: true}
      negative_regularization: {low: 0.05, high: 0.16, log: true}
  # Two cores cannot afford a full search for the remaining rankers. Each compares its defaults with
  # the best setting of that earlier search.
  - ranker: bpr-knn
    params: {epochs: 15, neighbours: 400}
    search:
      {learning_rate: [0.005], positive_regularization: [0.0424], negative_regularization: [0.865]}
  - ranker: neumf
    params: {factors: 32, mlp_factors: 16, negatives: 4, epochs: 12}
    search: {learning_rate: [0.0109], weight_decay: [0.336]}
  - ranker: mult-vae
    params: {factors: 64, hidden: 256, epochs: 50}
    search: {learning_rate: [0.00939], dropout: [0.543], beta: [0.516], weight_decay: [0.00186]}
  - {ranker: blend, params: {rankers: [ease, gf-cf (chebyshev), bpr-dns, bsl-mf, logistic-mf]}}
