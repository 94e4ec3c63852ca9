//! `CONNECTION.TABLE` and `CONNECTION.DATABASE.TABLE`, looked up for the statement that names them.

use std::sync::Arc;

use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    MemorySchemaProvider,
};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;

use super::{Reach, as_query_error};
use crate::sql::explain;
use crate::{Error, Problem, Result};

pub(super) async fn attach(state: &mut SessionState, reach: &Reach, statement: &Statement) -> Result<()> {
    let mut outside = state.resolve_table_references(statement).map_err(|error| explain(error, &[]))?;
    outside.retain(|table| table.schema().is_some() && state.schema_for_ref(table.clone()).is_err());
    for table in outside {
        let (connection, database) = match table.catalog() {
            Some(catalog) => (catalog, table.schema()),
            None => (table.schema().unwrap_or_default(), None),
        };
        reach.check(connection)?;
        let find = reach.engine.connector(connection)?.table;
        let rows = find(&reach.engine, connection, database, table.table()).await.map_err(as_query_error)?;
        let missing = || {
            let help = format!("SELECT * FROM contents('{connection}') lists what it has");
            Problem::new(format!("unknown table `{table}`")).help(help)
        };
        let rows = rows.ok_or_else(missing)?;
        let names = &state.config_options().catalog;
        let place = table.clone().resolve(&names.default_catalog, &names.default_schema);
        // The session shares its catalogues with this state, so they are copied before they change.
        let (earlier, catalogs) = (state.catalog_list(), MemoryCatalogProviderList::new());
        for name in earlier.catalog_names() {
            earlier.catalog(&name).map(|catalog| catalogs.register_catalog(name, catalog));
        }
        let catalog = MemoryCatalogProvider::new();
        catalog.register_schema(&place.schema, Arc::new(MemorySchemaProvider::new()))?;
        if let Some(earlier) = earlier.catalog(&place.catalog) {
            for name in earlier.schema_names() {
                earlier.schema(&name).map(|schema| catalog.register_schema(&name, schema)).transpose()?;
            }
        }
        let schema =
            catalog.schema(&place.schema).ok_or_else(|| Error::Internal("a schema is missing".into()))?;
        schema.register_table(place.table.to_string(), rows)?;
        catalogs.register_catalog(place.catalog.to_string(), Arc::new(catalog));
        state.register_catalog_list(Arc::new(catalogs));
    }
    Ok(())
}
