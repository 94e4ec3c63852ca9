//! FinOps' FOCUS 1.2: a row for each invoice line.

use arrow::array::RecordBatch;
use weir_engine::{Problem, Result};
use weir_operators::billing::{Instant, Invoice, Line, Number, Record, kind};
use weir_operators::record;

use crate::billing::{Desk, Document};

const QUANTITY_PLACES: u32 = 12;

record! {
    #[expect(non_snake_case, reason = "the specification names the columns")]
    struct Charge {
        BilledCost: Number,
        BillingAccountId: String,
        BillingAccountName: String,
        BillingCurrency: String,
        BillingPeriodEnd: Instant,
        BillingPeriodStart: Instant,
        ChargeCategory: String,
        ChargeClass: Option<String>,
        ChargeDescription: String,
        ChargeFrequency: String,
        ChargePeriodEnd: Instant,
        ChargePeriodStart: Instant,
        CommitmentDiscountStatus: Option<String>,
        ConsumedQuantity: Option<Number>,
        ConsumedUnit: Option<String>,
        ContractedCost: Number,
        ContractedUnitPrice: Option<Number>,
        EffectiveCost: Number,
        InvoiceId: String,
        InvoiceIssuerName: String,
        ListCost: Number,
        ListUnitPrice: Option<Number>,
        PricingCategory: Option<String>,
        PricingCurrency: String,
        PricingCurrencyContractedUnitPrice: Option<Number>,
        PricingCurrencyEffectiveCost: Number,
        PricingCurrencyListUnitPrice: Option<Number>,
        PricingQuantity: Option<Number>,
        PricingUnit: Option<String>,
        ProviderName: String,
        PublisherName: String,
        ServiceCategory: String,
        ServiceName: String,
        ServiceSubcategory: String,
        SkuId: Option<String>,
        SkuMeter: Option<String>,
        SkuPriceDetails: Option<String>,
        SkuPriceId: Option<String>,
        x_InvoiceLine: i64,
        x_LineKind: String,
        x_Dimensions: Option<String>,
    }
}

pub fn focus(desk: &Desk, documents: &[Document]) -> Result<RecordBatch> {
    let mut charges = Vec::new();
    for Document { invoice, lines } in documents {
        let nameless =
            || Problem::new("FOCUS needs the seller's name").help("set `billing.seller.name` in weir.yaml");
        let seller =
            invoice.seller_name.as_ref().or(desk.terms.billing.seller.name.as_ref()).ok_or_else(nameless)?;
        let mut listed = Number::ZERO;
        for line in lines {
            let mut charge = charge(invoice, line, seller)?;
            if line.kind == kind::TAX {
                charge.ListCost = Number::ratio(&[listed, invoice.tax_rate], &[], Number::PLACES)?;
            }
            listed += charge.ListCost;
            charges.push(Charge { ContractedCost: charge.ListCost, ..charge });
        }
    }
    Charge::to_batch(&charges)
}

fn charge(invoice: &Invoice, line: &Line, seller: &str) -> Result<Charge> {
    let (category, frequency) = match line.nature() {
        kind::USAGE => ("Usage", "Usage-Based"),
        kind::FEE => ("Purchase", "Recurring"),
        kind::TAX => ("Tax", "Recurring"),
        kind::MINIMUM => ("Adjustment", "Recurring"),
        kind::DISCOUNT | kind::CAP => ("Credit", "Recurring"),
        _ => ("Credit", "One-Time"),
    };
    let is_correction = line.corrects.is_some() || invoice.credits.is_some();
    let mut charge = Charge {
        BilledCost: line.amount,
        BillingAccountId: invoice.account.clone(),
        BillingAccountName: invoice.customer_name.clone(),
        BillingCurrency: invoice.currency.clone(),
        BillingPeriodEnd: invoice.period_end,
        BillingPeriodStart: invoice.period_start,
        ChargeCategory: category.into(),
        ChargeClass: is_correction.then(|| "Correction".into()),
        ChargeDescription: line.description.clone(),
        ChargeFrequency: frequency.into(),
        ChargePeriodEnd: line.charge_end,
        ChargePeriodStart: line.charge_start,
        EffectiveCost: line.amount,
        InvoiceId: invoice.number.clone(),
        InvoiceIssuerName: seller.into(),
        ListCost: line.amount,
        PricingCurrency: invoice.currency.clone(),
        PricingCurrencyEffectiveCost: line.amount,
        ProviderName: seller.into(),
        PublisherName: seller.into(),
        ServiceCategory: "AI and Machine Learning".into(),
        ServiceName: line.plan.as_deref().unwrap_or(seller).into(),
        ServiceSubcategory: "Generative AI".into(),
        x_InvoiceLine: line.line,
        x_LineKind: line.nature().into(),
        x_Dimensions: line.dimensions.clone(),
        ..Charge::default()
    };
    let (Some(quantity), Some(unit), Some(price), Some(per)) =
        (line.quantity, &line.unit, line.unit_price, line.per)
    else {
        return Ok(charge);
    };
    let (unit, blocks) = (capitalised(unit), Number::ratio(&[quantity], &[per], QUANTITY_PLACES)?);
    let sku = format!("{}/{}", charge.ServiceName, line.charge.as_deref().unwrap_or(kind::FEE));
    if line.nature() == kind::USAGE {
        (charge.ConsumedQuantity, charge.ConsumedUnit) = (Some(quantity), Some(unit.clone()));
    }
    Ok(Charge {
        ContractedUnitPrice: Some(price),
        // It must be this product, so the invoice's rounding shows in `BilledCost` and `EffectiveCost` alone.
        ListCost: Number::ratio(&[blocks, price], &[], Number::PLACES)?,
        ListUnitPrice: Some(price),
        PricingCategory: Some("Standard".into()),
        PricingCurrencyContractedUnitPrice: Some(price),
        PricingCurrencyListUnitPrice: Some(price),
        PricingQuantity: Some(blocks),
        PricingUnit: Some(if per == Number::ONE { unit } else { format!("{per} {unit}") }),
        SkuPriceId: Some(format!("{sku}/{}/{price}", line.tier.unwrap_or(1))),
        SkuId: Some(sku),
        SkuMeter: Some(line.meter.as_deref().unwrap_or(kind::FEE).into()),
        ..charge
    })
}

fn capitalised(word: &str) -> String {
    let mut letters = word.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
