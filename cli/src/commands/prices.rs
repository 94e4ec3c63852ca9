//! `prices show` and `prices import`.

use weir_engine::config::Zone;
use weir_engine::{Error, Problem, Result};
use weir_operators::prices::{self, PriceBook, PricesConfig};

use crate::Exit;
use crate::arguments::{Common, Prices};
use crate::printing::{Draft, RowPrinter};

pub fn prices(common: &Common, command: Prices) -> Result<Exit> {
    match command {
        Prices::Show { model, at, rows } => {
            let moment = |text: String| {
                let span = weir_server::report::span(&text, Zone::default());
                span.map(|(start, _)| start)
                    .ok_or_else(|| Problem::new(format!("--at: `{text}` is not a date such as 2026-09-30")))
            };
            let at = at.map(moment).transpose()?.unwrap_or_else(|| chrono::Utc::now().timestamp_micros());
            let book =
                common.engine(None)?.section("prices", |config: PricesConfig| PriceBook::new(&config))?;
            let rates = book.show(model.as_deref(), at)?;
            if rates.num_rows() == 0 {
                return Err(Error::Refused(format!(
                    "no model with a price matches `{}`",
                    model.unwrap_or_default()
                )));
            }
            let mut printer = RowPrinter::new(&rows, rates.schema())?;
            printer.write(&rates)?;
            printer.finish()?;
        }
        Prices::Import { genai_prices, litellm, output } => {
            let catalogue = prices::import(&genai_prices, &litellm)?;
            let (mut destination, draft) = Draft::open(output.as_deref())?;
            destination.write_all(catalogue.as_bytes()).map_err(Error::at("writing the catalogue"))?;
            draft.map_or(Ok(()), Draft::publish)?;
        }
    }
    Ok(Exit::Done)
}
