# Plans and customers for billing.yaml. The companies are examples.
billing:
  seller:
    name: Example AI Ltd
    address: "1 Example Street\nLeeds LS1 1AA\nUnited Kingdom"
    email: billing@example.com
    tax_id: GB000000000
  note: Please pay by bank transfer, quoting the invoice's number.

meters:
  tokens: {value: total_tokens, unit: tokens}
  sandbox: {event: sandbox_seconds, unit: seconds}
  storage: {event: storage_gb, aggregate: max, unit: GB}

plans:
  pro:
    currency: USD
    fee: 20
    charges:
      - {meter: model_cost, cost_plus: 1.2, by: model}
      - {meter: sandbox, name: Sandbox time, included: 3600, unit_price: 0.18, per: 3600}
  team:
    currency: GBP
    usd_rate: 0.78
    fee: 99
    charges:
      - meter: tokens
        name: Tokens
        included: 250000
        graduated: [{up_to: 500000, unit_price: 8}, {unit_price: 5}]
        per: 1000000
      - {meter: storage, name: Peak storage, unit_price: 0.25}
    changes:
      - {from: 2026-09-16, fee: 119}
  prepaid:
    currency: JPY
    usd_rate: 150
    prepaid: true
    charges:
      - {meter: model_cost, cost_plus: 1.5}

customers:
  - {account: acme, name: Acme Inc, address: "100 Example Avenue\nPortland, OR 97201", email: ap@acme.example}
  - {account: globex, name: Globex Ltd, address: "2 Example Road\nBristol BS1 1AA", tax_rate: 20%}

subscriptions:
  - {account: acme, plan: pro, start: 2026-08-01, budget: 25}
  - {account: globex, plan: team, start: 2026-08-01, time_zone: Europe/London, discount: 10%}
  - {account: initech, plan: prepaid, start: 2026-08-01, time_zone: Asia/Tokyo}

credits:
  - {account: initech, id: August top-up, amount: 1200, start: 2026-08-01, expires: 2027-08-01}
