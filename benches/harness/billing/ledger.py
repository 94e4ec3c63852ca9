"""A month of calls, metered by Weir into a data folder that both contenders then read."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import duckdb

MONTH = "2026-01"
FEE, MARKUP = "20", "1.2"
MODELS = ["gpt-5", "gpt-5-mini", "gpt-4o-mini", "claude-sonnet-4-5", "claude-haiku-4-5"]
MICROSECONDS = 31 * 24 * 3600 * 10**6

PIPELINE = """\
name: billing
epoch_size: 64MiB
sources:
  calls: {type: file, path: calls, events: model_calls}
steps:
  usage: {type: meter, input: calls}
sinks:
  usage: {type: table, input: usage}
"""

# Each plan's name in the report, and whether it splits its charge by model.
PLANS = {"one line for usage": False, "a line for each model": True}
CALLS_PER_FILE = 1_000_000


@dataclass(frozen=True)
class Ledger:
    folder: Path
    entries: int
    accounts: int

    @property
    def files(self) -> str:
        return str(self.folder / ".weir/pipelines/billing/files/usage-*.parquet")

    def write_settings(self, by_model: bool) -> None:
        charge = f"meter: model_cost, cost_plus: {MARKUP}" + (", by: model" if by_model else "")
        lines = [f"plans: {{pro: {{currency: USD, fee: {FEE}, charges: [{{{charge}}}]}}}}", "subscriptions:"]
        lines += [f"  - {{account: account-{n}, plan: pro, start: {MONTH}-01}}" for n in range(self.accounts)]
        (self.folder / "weir.yaml").write_text("\n".join(lines) + "\n")

    def forget_invoices(self) -> None:
        shutil.rmtree(self.folder / ".weir/pipelines/weir.books", ignore_errors=True)


def prepare(weir: Path, data: Path, entries: int, accounts: int) -> Ledger:
    """Calls come in order of time, and each belongs to any account."""
    ledger = Ledger(data / f"billing-{entries}-{accounts}", entries, accounts)
    calls = ledger.folder / "calls"
    if not calls.exists():
        draft = ledger.folder / "draft"
        draft.mkdir(parents=True, exist_ok=True)
        for first in range(0, entries, CALLS_PER_FILE):
            duckdb.execute(f"""
                copy (
                    select 'chatcmpl-' || md5(i::varchar)[:29] as call_id,
                           make_timestamp(epoch_us(date '{MONTH}-01') + i * {MICROSECONDS // entries})
                               as event_time,
                           'account-' || hash(i) % {accounts} as account,
                           {MODELS}[(1 + hash(i + {entries}) % {len(MODELS)})::int] as model,
                           (100 + hash(i + {2 * entries}) % 20000)::bigint as input_tokens,
                           (10 + hash(i + {3 * entries}) % 2000)::bigint as output_tokens
                    from range({first}, {min(first + CALLS_PER_FILE, entries)}) as numbers(i)
                ) to '{draft / f"{first:012}.parquet"}'""")
        draft.rename(calls)
    (ledger.folder / "billing.yaml").write_text(PIPELINE)
    ledger.write_settings(by_model=False)
    subprocess.run([weir, "run", "billing.yaml"], cwd=ledger.folder, check=True)
    return ledger
