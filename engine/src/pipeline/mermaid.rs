//! Draws a pipeline as a Mermaid flowchart.

use std::collections::BTreeSet;

use super::{Graph, Origin};
use crate::Edge;

impl Graph {
    pub fn mermaid(&self) -> String {
        let mut lines = vec!["flowchart LR".to_owned()];
        let mut arrows = BTreeSet::new();
        let arrow = |input: &str, to: String| {
            let label = match self.tables.get(input).map(|table| table.edge()) {
                Some(Edge::Ledger) => "ledger",
                Some(Edge::Update) => "update",
                Some(Edge::Replace) => "replace",
                _ => "append",
            };
            format!("  table_{input} -->|{label}| {to}")
        };
        for (name, table) in self.tables.iter().filter(|(_, table)| !table.is_private()) {
            let (open, close) =
                if matches!(table.origin, Origin::Source(_)) { ("([", "])") } else { ("[", "]") };
            lines.push(format!("  table_{name}{open}\"{name}: {}\"{close}", table.kind));
            arrows.extend(table.inputs.iter().map(|input| arrow(input, format!("table_{name}"))));
        }
        for sink in &self.sinks {
            lines.push(format!("  sink_{0}[(\"{0}: {1}\")]", sink.name, sink.kind));
            arrows.insert(arrow(&sink.input, format!("sink_{}", sink.name)));
        }
        lines.extend(arrows);
        lines.join("\n")
    }
}
