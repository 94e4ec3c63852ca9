//! Fills `${name}` in after the YAML is parsed, so a value can never change the file's structure.

use indexmap::IndexMap;

use crate::config::{Document, Node, Scalar, Value};
use crate::{Diagnostic, Error, Problem, Result};

type Params = IndexMap<String, Node>;

pub(super) fn fill(document: &mut Document, set: &[(String, String)]) -> Result<Vec<Diagnostic>> {
    let params = resolve(document, set)?;
    let mut problems = Vec::new();
    if let Value::Map(entries) = &mut document.root.value {
        // A test's records are data, and may well hold `${`.
        for (_, value) in entries.iter_mut().filter(|(k, _)| !matches!(k.text(), Some("params" | "tests"))) {
            fill_node(value, &params, &mut problems);
        }
    }
    Ok(problems.into_iter().map(|(offset, problem)| document.at(offset, problem)).collect())
}

fn resolve(document: &Document, set: &[(String, String)]) -> Result<Params> {
    let declared = document.root.get("params").map_or(&[][..], Node::entries);
    let named = |(key, value): &(Node, Node)| (key.text().unwrap_or_default().to_owned(), value.clone());
    let mut params: Params = declared.iter().map(named).collect();
    let mut given: IndexMap<&str, Vec<Node>> = IndexMap::new();
    for (name, text) in set {
        let scalar = Scalar { text: text.clone(), plain: false, from_command_line: true };
        given.entry(name).or_default().push(Node { value: Value::Scalar(scalar), offset: 0 });
    }
    for (name, mut values) in given {
        let Some(param) = params.get_mut(name) else {
            let problem = Problem::new(format!("--set {name}: the pipeline has no such parameter"));
            return Err(Error::from(problem.help("declare it under `params`").suggest(name, params.keys())));
        };
        param.value = if values.len() == 1 { values.remove(0).value } else { Value::List(values) };
    }
    Ok(params)
}

fn fill_node(node: &mut Node, params: &Params, problems: &mut Vec<(usize, Problem)>) {
    match &mut node.value {
        Value::List(items) => items.iter_mut().for_each(|item| fill_node(item, params, problems)),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, value)| fill_node(value, params, problems)),
        Value::Scalar(scalar) if scalar.text.contains("${") => match substitute(&scalar.text, params) {
            Ok(value) => node.value = value,
            Err(problem) => problems.push((node.offset, problem)),
        },
        Value::Scalar(_) => {}
    }
}

fn substitute(template: &str, params: &Params) -> Result<Value, Problem> {
    let mut filled = Scalar::default();
    let mut rest = template;
    let mut quoted = false;
    while let Some((before, after)) = rest.split_once("${") {
        quoted ^= before.matches('\'').count() % 2 == 1;
        filled.text.push_str(before);
        if before.ends_with('$') {
            filled.text.push('{');
            rest = after;
            continue;
        }
        let unclosed = || Problem::new("`${` is never closed").help("write `$${` for the text `${`");
        let (name, after) = after.split_once('}').ok_or_else(unclosed)?;
        let param = lookup(name, params)?;
        if template.len() == name.len() + "${}".len() {
            return Ok(param.value.clone());
        }
        let Value::Scalar(value) = &param.value else {
            let problem =
                Problem::new(format!("`{name}` holds several values, which cannot be part of a text"));
            return Err(problem.help(format!("use \"${{{name}}}\" alone")));
        };
        filled.from_command_line |= filled.text.is_empty() && value.from_command_line;
        // Between single quotes the value is SQL text, and stays text.
        match quoted && after.contains('\'') {
            true => filled.text.push_str(&value.text.replace('\'', "''")),
            false => filled.text.push_str(&value.text),
        }
        rest = after;
    }
    filled.text.push_str(rest);
    Ok(Value::Scalar(filled))
}

fn lookup<'a>(name: &str, params: &'a Params) -> Result<&'a Node, Problem> {
    match params.get(name) {
        Some(param) if param.is_null() => Err(Problem::new(format!("the parameter `{name}` has no value"))
            .help(format!("add --set {name}=VALUE"))),
        Some(param) => Ok(param),
        None => Err(Problem::new(format!("unknown parameter `{name}`"))
            .help("declare it under `params`")
            .suggest(name, params.keys())),
    }
}
