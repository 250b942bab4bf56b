# What will a customer of the UCI Online Retail shop (Chen, Sain and Guo, 2012) buy in the last month,
# repeat purchases included? Put the log's CSV or Excel files in the directory online-retail.
data:
  path: online-retail
  columns: {user: CustomerID, item: StockCode, time: InvoiceDate}
  min_user_items: 5
  min_item_users: 5
split: {method: time, test: 2011-11-09, validation: 30d}
repeat_items: allow
metrics: [ndcg@10, recall@20]
tune: {trials: 12}
runs: 3
baseline: buy-again
rankers:
  - popularity
  - recent-popularity
  - buy-again
  - item-knn
  - ease
  - {ranker: ials, params: {factors: 128}}
  - {ranker: bpr, params: {factors: 128, epochs: 100}}
  - {ranker: bpr-dns, params: {factors: 128, epochs: 60}}
