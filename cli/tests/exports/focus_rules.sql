-- Requirements of FOCUS 1.2, as conditions that every row meets.
"BillingPeriodStart" < "BillingPeriodEnd" AND "ChargePeriodStart" < "ChargePeriodEnd"
"ListUnitPrice" IS NULL OR CAST("ListUnitPrice" AS DECIMAL(16, 6)) * CAST("PricingQuantity" AS DECIMAL(21, 12)) = "ListCost"
("ChargeCategory" IN ('Usage', 'Purchase')) = ("PricingQuantity" + "ListUnitPrice" IS NOT NULL AND "PricingUnit" || "SkuId" IS NOT NULL)
("ChargeCategory" = 'Usage') = ("ConsumedQuantity" IS NOT NULL AND "ConsumedUnit" IS NOT NULL)
"ChargeCategory" <> 'Credit' OR "ListCost" = "BilledCost" AND "EffectiveCost" = "BilledCost"
"ChargeCategory" <> 'Purchase' OR "ChargeFrequency" <> 'Usage-Based'
