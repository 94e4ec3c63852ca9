connections:
  warehouse:
    type: clickhouse
    url: http://127.0.0.1:8123
    # username: weir
    # password: {env: CLICKHOUSE_PASSWORD}
