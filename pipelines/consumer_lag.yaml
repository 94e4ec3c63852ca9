name: consumer_lag
description: Why is consumer lag rising? Puts a lag metric, error logs and ClickHouse's rows side by side, by minute.

params:
  minutes: 60
  lag: sum(kafka_consumergroup_lag) # PromQL
  errors: '{app="ingest"} |~ "(?i)error"' # LogQL
  table: usage # what the consumer writes to
  time_column: event_time

steps:
  by_minute:
    type: sql
    query: |
      WITH lag AS (
        SELECT event_time AS minute, sum(value) AS lag
        FROM prometheus('metrics', '${lag}',
                        date_trunc('minute', now()) - interval '${minutes} minutes', now(), '1m')
        GROUP BY 1
      ), errors AS (
        SELECT date_trunc('minute', event_time) AS minute, count(*) AS errors,
               first_value(line ORDER BY event_time) AS first_error
        FROM loki('logs', '${errors}', date_trunc('minute', now()) - interval '${minutes} minutes', now())
        GROUP BY 1
      ), written AS (
        SELECT * FROM clickhouse('warehouse', '
          SELECT toStartOfMinute(${time_column}) AS minute, count() AS written FROM ${table}
          WHERE ${time_column} >= toStartOfMinute(now()) - INTERVAL ${minutes} MINUTE GROUP BY minute')
      )
      -- What happens during a minute shows in the lag at its end.
      SELECT lag.minute, lag.lag,
             lead(lag.lag) OVER (ORDER BY lag.minute) - lag.lag AS lag_change,
             coalesce(written.written, 0) AS rows_written,
             coalesce(errors.errors, 0) AS errors, errors.first_error
      FROM lag
      LEFT JOIN errors ON errors.minute = lag.minute
      LEFT JOIN written ON written.minute = lag.minute

sinks:
  # weir sql "SELECT * FROM consumer_lag ORDER BY minute"
  consumer_lag: {type: table, input: by_minute}
