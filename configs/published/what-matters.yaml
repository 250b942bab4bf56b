# An ablation study of BPR, with one change for each ranker. Each variant tunes its own learning
# rate, regularisation and sampler parameter. A `search` centres a range for that variant.
data: {dataset: ml-1m, min_rating: 4, min_user_items: 10, min_item_users: 10}
metrics: [ndcg@10, recall@10, auc]
tune: {trials: 8}
runs: 1
baseline: plain
rankers:
  - {ranker: bpr, label: plain, params: &plain {factors: 64, epochs: 100, sampler: uniform}}
  - ranker: bpr
    label: no penalty
    params: {<<: *plain, regularization: 0}
    search: {learning_rate: {low: 0.004, high: 0.03, log: true}}
  # A search would start from the default, which has three penalties.
  - {ranker: bpr, label: one penalty, params: *plain, sweep: {regularization: [0.01, 0.02]}}
  - {ranker: bpr, label: item bias, params: {<<: *plain, item_bias: true}}
  - ranker: bpr
    label: constant rate
    params: {<<: *plain, decay: false}
    search: {learning_rate: {low: 0.01, high: 0.05, log: true}}
  - ranker: bpr
    label: popularity sampler
    params: {<<: *plain, sampler: popularity}
    search: {exponent: {low: 0.1, high: 0.75}}
  - {ranker: bpr-dns, label: hardest sampler, params: {factors: 64, epochs: 100}}
  - {ranker: bpr, label: adaptive sampler, params: {<<: *plain, sampler: adaptive}}
  - ranker: bpr
    label: adam
    params: {<<: *plain, optimizer: adam}
    search: {learning_rate: {low: 0.003, high: 0.03, log: true}}
  - {ranker: bpr, label: 16 factors, params: {<<: *plain, factors: 16}}
  - {ranker: bpr, label: 256 factors, params: {<<: *plain, factors: 256}}
  # A Newton epoch is one costly step, so this variant has the penalties of `plain` and no trials.
  - {ranker: bpr, label: newton, inherit: plain, params: {optimizer: newton, epochs: 25}}
