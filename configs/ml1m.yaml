# MovieLens-1M, with the protocol of Anelli et al., "Top-N Recommendation Algorithms: A Quest for
# the State-of-the-Art", UMAP 2022. All settings were chosen on the validation set.
# published/ml1m-a.yaml is the same experiment with tuning, larger models and more rankers.
data:
  dataset: ml-1m
  min_rating: 4
  min_user_items: 10
  min_item_users: 10
split: {method: random, test: 0.2}
metrics: [auc, ndcg@10, recall@10]
baseline: bpr
rankers:
  - random
  - popularity
  - ranker: item-knn
    params: {neighbours: 157, similarity: pearson, shrink: 45, asymmetry: 0.93}
  - {ranker: ease, params: {regularization: 712}}
  - ranker: ials
    params: {factors: 70, alpha: 10.8, regularization: 109, frequency_scaling: 0.24}
  - ranker: logistic-mf
    params:
      epochs: 35
      learning_rate: 0.0579
      user_regularization: 0.0779
      positive_regularization: 0.0112
      negative_regularization: 0.0736
  - ranker: softmax-mf
    params:
      factors: 64
      epochs: 30
      negatives: 8
      learning_rate: 0.103
      user_regularization: 0.121
      positive_regularization: 0.00855
      negative_regularization: 0.0778
  - ranker: bpr  # uniform negatives
    params: &bpr
      factors: 64
      epochs: 181
      learning_rate: 0.101
      user_regularization: 0.0193
      positive_regularization: 0.00385
      negative_regularization: 0.0347
  - ranker: bpr
    label: bpr (torch)
    params: {<<: *bpr, backend: torch}
    optional: true
  - ranker: bpr-dns
    params:
      factors: 64
      pool: 5
      epochs: 42
      learning_rate: 0.0532
      user_regularization: 0.101
      positive_regularization: 0.00163
      negative_regularization: 0.0163
  - ranker: implicit-bpr
    params: {epochs: 96, learning_rate: 0.003, regularization: 0.0005}
    optional: true
  - ranker: implicit-als
    params: {alpha: 10, regularization: 100}
    optional: true
