# Each user's last item on MovieLens-1M, ranked against all items, with equal times in file order.
# Each ranker gets one search of eight trials, but sasrec gets none. The fixed values are the best of
# a few settings on the validation set.
data: {dataset: ml-1m, min_item_users: 5, order: file}
split: {method: leave-last-out, validation: 1}
refit: false
validation_in_history: true
metrics: [ndcg@10, hit@10]
tune: {trials: 8}
runs: 1
rankers:
  - popularity
  - ease
  - ranker: sequential-ease
    params: {reverse_weight: 0}
    search: {regularization: {low: 100, high: 1000, log: true}, decay: {low: 0.7, high: 0.9}}
  - {ranker: fpmc, params: {factors: 64, epochs: 40}}
  - ranker: fpmc
    label: fpmc-dns
    params: {sampler: hardest, pool: 8, factors: 64, epochs: 25, learning_rate: 0.1}
  # Chosen from about 15 fits on the validation set, most of them with two epochs.
  - ranker: sasrec
    params:
      epochs: 10
      factors: 64
      layers: 2
      max_length: 80
      learning_rate: 0.006
      dropout: 0.1
      weight_decay: 0.05
  - {ranker: blend, params: {rankers: [sasrec, fpmc-dns, sequential-ease, ease]}}
