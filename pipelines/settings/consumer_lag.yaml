connections:
  metrics: {type: prometheus, url: "http://127.0.0.1:9090"}
  logs: {type: loki, url: "http://127.0.0.1:3100"}
  warehouse:
    type: clickhouse
    url: http://127.0.0.1:8123
    # username: weir
    # password: {env: CLICKHOUSE_PASSWORD}
