# Each user's last item on the 5-core of Amazon Beauty, ranked against all items. Each ranker gets
# one search of eight trials, but sasrec gets none. The fixed values are the best of a few settings
# on the validation set.
data: {dataset: amazon-beauty}
split: {method: leave-last-out, validation: 1}
refit: false
validation_in_history: true
metrics: [ndcg@10, hit@10]
tune: {trials: 8}
runs: 1
rankers:
  - popularity
  - ranker: sequential-ease
    params: {reverse_weight: 0.3}
    search: {regularization: {low: 70, high: 300, log: true}, decay: {low: 0.65, high: 0.88}}
  - ranker: fpmc
    params:
      factors: 128
      epochs: 60
      init_scale: 0.5
      history_decay: 0.5
      regularization: 0.015
      user_regularization: 0.05
      history_regularization: 0.01
    search: {learning_rate: {low: 0.15, high: 0.35}, history_length: {low: 2, high: 7}}
  - ranker: fpmc
    label: fpmc-dns
    params:
      sampler: hardest
      pool: 16
      factors: 128
      epochs: 40
      init_scale: 0.5
      history_decay: 0.6
      regularization: 0.04
      user_regularization: 0.15
      history_regularization: 0.03
    search: {learning_rate: {low: 0.15, high: 0.35}, history_length: {low: 2, high: 7}}
  # Chosen from about 30 fits on the validation set, most of them with one block and 12 epochs.
  - ranker: sasrec
    params:
      epochs: 36
      factors: 64
      layers: 2
      max_length: 24
      learning_rate: 0.006
      dropout: 0.5
      weight_decay: 0.45
      negatives: 2048
      exponent: 0.5
      correction: true
      neighbour_weight: 0.6
      lookahead_weight: 0.3
  - {ranker: blend, params: {rankers: [sasrec, sequential-ease, fpmc-dns]}}
  # These three also use the items' brands and categories.
  - {ranker: hybrid-bpr, params: {factors: 64, epochs: 30}}
  - ranker: sasrec
    label: sasrec with features
    inherit: sasrec
    params: {feature_weight: 1, neighbour_weight: 1, epochs: 40, negatives: 1024, weight_decay: 0.3}
  - ranker: blend
    label: blend with features
    params: {rankers: [sasrec with features, sequential-ease, hybrid-bpr]}
