connections:
  # Prometheus takes writes only with --web.enable-remote-write-receiver.
  metrics: {type: prometheus, url: "http://127.0.0.1:9090"}
