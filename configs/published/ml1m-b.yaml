# MovieLens-1M, with the protocol of RecBole-GNN's result table and 64 factors.
data: {dataset: ml-1m, min_rating: 3}
split: {method: random, test: 0.1, validation: 0.1, round: down}
refit: false
metrics: [ndcg@10, recall@10, auc]
tune: {trials: 8}
runs: 1
baseline: bpr
rankers:
  - popularity
  - ease
  - {ranker: ials, params: {factors: 64}}
  - {ranker: bpr, params: {factors: 64, epochs: 200}}
  - {ranker: bpr-dns, params: {factors: 64, epochs: 60}}
  - {ranker: softmax-mf, params: {factors: 64, epochs: 50, negatives: 8}}
  - {ranker: bsl-mf, params: {factors: 64, epochs: 10, negatives: 200}}
  # A fit of a graph model takes minutes, so lightgcn has two trials and simgcl has none. The
  # defaults of simgcl were the best of 13 settings on this validation set.
  - ranker: lightgcn
    params: {factors: 64, layers: 3, epochs: 60, regularization: 0.0005}
    search: {learning_rate: [0.1]}
  - ranker: simgcl
    params:
      {factors: 64, layers: 2, epochs: 50, learning_rate: 0.3, noise: 0.2, temperature: 0.15,
       contrast: 0.02, regularization: 0.0001}
  - {ranker: blend, params: {rankers: [ease, ials, bpr-dns, softmax-mf, bsl-mf]}}
