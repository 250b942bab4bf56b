# Gowalla, with the training and test files of the LightGCN paper. The validation set is taken from
# the training file. A fit takes up to 5 minutes, so the searches are small.
data: {dataset: gowalla}
metrics: [recall@20, ndcg@20, ndcg@10, auc]
tune: {trials: 4, batch: 2}
runs: 1
baseline: bpr
rankers:
  - popularity
  - item-knn
  - ranker: rp3beta
    params: {neighbours: 1000, normalize: true, prune: both}
    search: {alpha: {low: 0.4, high: 0.8}, beta: {low: 0, high: 0.4}}
  - ranker: gf-cf
    label: gf-cf (chebyshev)
    params: {filter: chebyshev, factors: 512, phi: 1.5}
    search: {alpha: [0.2], beta: [0.4]}  # the defaults against the values of ChebyCF's authors
  - {ranker: ials, params: {factors: 512}}
  - {ranker: bpr, params: {factors: 128, epochs: 150}}
  - ranker: bpr-dns
    params: {factors: 256, epochs: 60, pool: 48}
    search:
      learning_rate: {low: 0.12, high: 0.25, log: true}
      user_regularization: {low: 0.035, high: 0.08, log: true}
      positive_regularization: {low: 0.008, high: 0.025, log: true}
      negative_regularization: {low: 0.03, high: 0.07, log: true}
  - {ranker: softmax-mf, params: {factors: 64, epochs: 50, negatives: 16}}
  - ranker: bsl-mf
    params:  # temperature and negative_weight are the values of its authors
      {factors: 64, learning_rate: 0.05, negatives: 400, temperature: 0.08, negative_weight: 1.22}
    search: {epochs: [80, 160]}
  # The members and their equal weights are fixed in advance.
  - {ranker: blend, params: {rankers: [gf-cf (chebyshev), ials, bsl-mf], weights: [1, 1, 1]}}
