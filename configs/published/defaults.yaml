# The experiment of data-sets.yaml without tuning.
datasets:
  - {name: ml-100k, data: {dataset: ml-100k}}
  - {name: lastfm, data: {dataset: lastfm}}
  - {name: beauty, data: {dataset: amazon-beauty}}
  - {name: citeulike-t, data: {path: citeulike-t/interactions.csv}}
  - name: online-retail
    data:
      path: online-retail
      columns: {user: CustomerID, item: StockCode, time: InvoiceDate}
      min_user_items: 5
      min_item_users: 5
split: {method: random, test: 0.2}
metrics: [ndcg@10, recall@20]
rankers: [popularity, ease, ials, bpr, bpr-dns, softmax-mf, bsl-mf]
