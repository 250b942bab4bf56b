# The rankers with data-dependent defaults on five data sets, with their own search ranges.
# defaults.yaml runs them without tuning. The files of the last two are not downloaded: see the
# comments in shop.yaml and new-items.yaml.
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
tune: {trials: 8}
runs: 1
rankers: [popularity, ease, ials, bpr, bpr-dns, softmax-mf, bsl-mf]
