# Gives every kind of line, and names that must stay text.
billing:
  seller: {name: Example AI Ltd, address: "1 Mill Lane\nLeeds LS1 4AB\nUnited Kingdom", email: billing@example.com, tax_id: GB123456789}
  tax_rate: 20%
  note: "Pay by bank transfer, quoting the invoice number.\nIBAN GB00 EXAM 0000 0000 0000 00"
customers:
  - {account: acme, name: Acme Inc, address: "400 Harbor Road\nBoston, MA 02110\nUnited States", email: ap@example.org}
  - {account: odd, name: "=1+1 <b>Bold</b> & Co", address: "<img src=x>", tax_rate: 0%}
meters:
  output: {value: output_tokens, unit: tokens}
  requests: {aggregate: count, unit: requests}
plans:
  Team:
    currency: USD
    fee: 1200
    discount: 10%
    charges:
      - {meter: model_cost, cost_plus: 1.2, included: 5, by: model}
      - {meter: output, name: Output, included: 1000000, per: 1000000, graduated: [{up_to: 5000000, unit_price: 0.375}, {unit_price: 0.25}]}
      - {meter: requests, name: Requests, package: {size: 2, price: 4}, cap: 6}
  Yen: {currency: JPY, usd_rate: 150, fee: 3000, minimum: 5000, charges: [{meter: output, name: "<i>Out</i>", unit_price: 1, per: 3600}]}
subscriptions:
  - {account: acme, plan: Team, start: 2026-09-01, time_zone: America/New_York}
  - {account: odd, plan: Yen, start: 2026-09-02, time_zone: Asia/Tokyo}
credits:
  - {account: acme, id: welcome, amount: 50, start: 2026-10-01}
