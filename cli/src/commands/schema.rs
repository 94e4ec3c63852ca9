//! `schema`.

use weir_engine::{Engine, Result};

use crate::Exit;
use crate::arguments::Schema;
use crate::printing::line;

pub fn schema(of: Schema) -> Result<Exit> {
    let engine = Engine::new(weir_server::registry(), None, None)?;
    let page = |title: &str, name: &str, body: String| {
        format!("# {title}\n\n<!-- Written by `weir schema {name}`. -->\n\n{}", body.trim_end())
    };
    line(match of {
        Schema::Pipeline => format!("{:#}", engine.registry().pipeline_schema()),
        Schema::Settings => format!("{:#}", engine.registry().settings_schema()),
        Schema::Keys => page("Configuration keys", "keys", engine.registry().reference()),
        Schema::Tables => page("Tables", "tables", weir_server::table_reference()),
    })?;
    Ok(Exit::Done)
}
