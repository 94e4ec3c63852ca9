# One account for each rule. lines.csv has the invoices for 2026-01, worked out from docs/billing.md.
meters:
  units: {event: u, dimensions: {project: project}}
  calls: {event: u, aggregate: count, where: quantity > 1}
  projects: {event: u, aggregate: unique, value: project}
  peak: {event: u, aggregate: max}
  last: {event: u, aggregate: latest}
  free: {event: other}
plans:
  graduated:
    currency: USD
    charges:
      - {meter: units, included: 10, graduated: [{up_to: 100, unit_price: 0.5}, {up_to: 200, unit_price: 0.25}, {unit_price: 0.005}]}
  volume: {currency: USD, charges: [{meter: units, volume: [{up_to: 100, unit_price: 2}, {unit_price: 1}]}]}
  package: {currency: KWD, charges: [{meter: units, included: 5, package: {size: 10, price: 0.1235}}]}
  aggregates:
    currency: USD
    charges: [{meter: calls, unit_price: 1}, {meter: projects, unit_price: 1}, {meter: peak, unit_price: 1}, {meter: last, unit_price: 1}]
  matching:
    currency: USD
    charges:
      - {meter: units, name: dear, match: {project: [a, b]}, unit_price: 2, cap: 5}
      - {meter: units, by: project, included: 1, unit_price: 1, discount: 50%}
  limits: {currency: USD, fee: 10, discount: 50%, minimum: 30, charges: [{meter: units, unit_price: 1, minimum: 5}]}
  changing:
    currency: JPY
    fee: 1000
    charges: [{meter: units, included: 10000, unit_price: 1}, {meter: peak, unit_price: 0.31}]
    changes: [{from: 2026-01-11, fee: 2000, cap: 3100}]
  unit: {currency: USD, fee: 28, charges: [{meter: units, unit_price: 1}]}
customers:
  - {account: limits, tax_rate: 8.25%}
subscriptions:
  - {account: graduated, plan: graduated, start: 2026-01-01}
  - {account: volume_at, plan: volume, start: 2026-01-01}
  - {account: volume_past, plan: volume, start: 2026-01-01}
  - {account: package, plan: package, start: 2026-01-01}
  - {account: aggregates, plan: aggregates, start: 2026-01-01}
  - {account: matching, plan: matching, start: 2026-01-01}
  - {account: limits, plan: limits, start: 2026-01-01, discount: 10%}
  - {account: changing, plan: changing, start: 2026-01-01, time_zone: Asia/Tokyo}
  - {account: anchored, plan: unit, start: 2025-12-31, anchor_day: 31}
  - {account: anchored, plan: volume, start: 2026-02-14}
  - {account: credited, plan: unit, start: 2026-01-01}
credits:
  - {account: credited, id: lasting, amount: 7, start: 2026-01-31}
  - {account: credited, id: short, amount: 100, start: 2025-12-01, expires: 2026-01-10}
  - {account: credited, id: expired, amount: 100, start: 2025-12-01, expires: 2026-01-01}
  - {account: credited, id: early, amount: 100, start: 2026-02-01}
