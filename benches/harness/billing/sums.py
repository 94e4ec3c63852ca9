"""DuckDB's plain sum of a ledger, in a process of its own. Prints how long the query took."""

import sys
import time

import duckdb

if __name__ == "__main__":
    files, output = sys.argv[1:]
    connection = duckdb.connect(config={"preserve_insertion_order": False})
    connection.execute("set enable_progress_bar = false")
    connection.execute(f"select sum(cost) from (from read_parquet('{files}') limit 1000)").fetchall()
    began = time.perf_counter()
    connection.execute(f"""
        create table sums as
        select account, model, sum(cost) as cost from read_parquet('{files}') group by account, model""")
    print(time.perf_counter() - began)
    connection.execute(f"copy sums to '{output}' (format csv, header)")
