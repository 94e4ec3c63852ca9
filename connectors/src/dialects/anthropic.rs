//! What is particular to Anthropic's Messages: one response may sample several times.

use super::Fault;
use super::body::Extra;
use super::rows::Call;
use super::tokens::{Tokens, Writer};
use super::usage::Usage;
use crate::json::Json;

/// `message` iterations are already in the call's counts. Compactions are added to them, and
/// advisors are returned.
pub fn iterations<'a>(list: Json<'a>, call: &mut Call) -> Result<Vec<Extra<'a>>, Fault> {
    let (mut advisors, mut prompts) = (Vec::new(), Vec::new());
    for iteration in list.items() {
        let [kind, model] = iteration.fields(["type", "model"]);
        let tokens = Tokens::reconcile(&Usage::of(iteration), Writer::default())?;
        if kind.written() == "advisor_message" {
            advisors.push(Extra { suffix: format!("advisor{}", advisors.len() + 1), model, tokens });
        } else if let Some(tokens) = tokens {
            prompts.push(tokens.prompt());
            if kind.written() == "compaction" {
                call.tokens.get_or_insert_default().add(&tokens)?;
            }
        }
    }
    if let (Some(tokens), [_, _, ..]) = (&mut call.tokens, &prompts[..]) {
        tokens.context = prompts.into_iter().max().unwrap_or(0);
    }
    Ok(advisors)
}
