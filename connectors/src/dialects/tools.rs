//! Tool results, joined with the calls that asked for them.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::Outcome;
use super::rows::{Labels, Rows, ToolOutput};
use crate::json::{Json, Kind};

const PENDING_CALLS: usize = 256;
const PENDING_BYTES: usize = 16 << 20;

/// A log's latest tool calls, oldest first: id, name, and arguments as JSON.
#[derive(Clone, Default)]
pub struct Pending {
    calls: VecDeque<Arc<[String; 3]>>,
    bytes: usize,
}

impl Pending {
    pub fn remember(&mut self, id: Json, tool: Json, arguments: Json) {
        let size = |call: &[String; 3]| call.iter().map(String::len).sum::<usize>();
        let call = [id.text(), tool.text(), arguments.source().unwrap_or_default()].map(Cow::into_owned);
        self.bytes += size(&call);
        while (self.calls.len() >= PENDING_CALLS || self.bytes > PENDING_BYTES)
            && let Some(oldest) = self.calls.pop_front()
        {
            self.bytes -= size(&oldest);
        }
        self.calls.push_back(Arc::new(call));
    }

    pub fn answer(&self, result: ToolOutput, rows: &mut Rows) {
        let id = result.id.text();
        let Some([_, tool, arguments]) =
            self.calls.iter().rev().map(|call| &**call).find(|call| call[0] == id)
        else {
            return rows.tool_output(&result);
        };
        let arguments = Json::parse(arguments).unwrap_or_default();
        rows.tool_output(&ToolOutput { tool: tool.as_str().into(), arguments, ..result });
    }

    /// Takes in one item of a conversation.
    pub fn follow(&mut self, item: Json, labels: Labels, dialect: &'static str, rows: &mut Rows) {
        match Part::of(item) {
            Part::Call { id, tool, arguments } => self.remember(id, tool, arguments),
            Part::Result(result) => self.answer(ToolOutput { labels, dialect, ..result }, rows),
            Part::Other => {}
        }
    }
}

/// A message, a content block or a Responses item, in any API's spelling.
enum Part<'a> {
    Call { id: Json<'a>, tool: Json<'a>, arguments: Json<'a> },
    Result(ToolOutput<'a>),
    Other,
}

impl<'a> Part<'a> {
    fn of(item: Json<'a>) -> Self {
        #[rustfmt::skip]
        let [
            kind, role, id, call_id, use_id, tool_call_id, name, input, arguments, action, content, output, is_error,
            function, gemini_call, snake_call, gemini_result, snake_result, bedrock_call, bedrock_result,
        ] = item.fields([
            "type", "role", "id", "call_id", "tool_use_id", "tool_call_id", "name", "input", "arguments", "action",
            "content", "output", "is_error", "function", "functionCall", "function_call", "functionResponse",
            "function_response", "toolUse", "toolResult",
        ]);
        let result = |id, tool, output, is_error| {
            Self::Result(ToolOutput { id, tool, output, is_error, ..ToolOutput::default() })
        };
        let nested_call = function.or(gemini_call).or(snake_call).or(bedrock_call);
        match (kind.written(), role.written()) {
            ("tool_use" | "function_call" | "custom_tool_call" | "local_shell_call", _) => {
                let tool = if action.is_null() { name } else { name.or("local_shell".into()) };
                Self::Call { id: call_id.or(id), tool, arguments: arguments.or(input).or(action) }
            }
            ("tool_result", _) => result(use_id, name, content, is_error.boolean().or(Some(false))),
            ("function_call_output" | "custom_tool_call_output" | "local_shell_call_output", _) => {
                result(call_id.or(id), name, output, None)
            }
            (_, "tool" | "function") if !content.is_null() => result(tool_call_id, name, content, None),
            _ if !nested_call.is_null() => {
                let [own_id, use_id, tool, arguments, args, input] =
                    nested_call.fields(["id", "toolUseId", "name", "arguments", "args", "input"]);
                Self::Call { id: id.or(own_id).or(use_id), tool, arguments: arguments.or(args).or(input) }
            }
            _ if !bedrock_result.is_null() => {
                let [id, content, status] = bedrock_result.fields(["toolUseId", "content", "status"]);
                result(id, name, content, status.filled().map(|status| status == "error"))
            }
            _ if !gemini_result.or(snake_result).is_null() => {
                let [id, tool, response] = gemini_result.or(snake_result).fields(["id", "name", "response"]);
                result(id, tool, response, None)
            }
            _ => Self::Other,
        }
    }
}

/// A gateway's log holds the list itself in place of a request.
pub fn messages(request: Json<'_>) -> Json<'_> {
    let [messages, input, contents] = request.fields(["messages", "input", "contents"]);
    messages.or(input).or(contents).or(if request.kind() == Kind::Array { request } else { Json::NULL })
}

pub fn definitions(request: Json<'_>) -> Json<'_> {
    let [tools, bedrock, parameters] = request.fields(["tools", "toolConfig", "model_parameters"]);
    tools.or(bedrock.or(parameters).get("tools"))
}

/// Adds the results that follow the model's last turn. Earlier ones were new in an earlier request.
pub fn from_request(request: Json, labels: Labels, dialect: &'static str, rows: &mut Rows) -> Outcome {
    // Gemini's calls may have no id; those of one tool are then answered in order.
    let mut calls: HashMap<&str, VecDeque<(Json, Json)>> = HashMap::default();
    let mut results = Vec::new();
    for message in messages(request).items() {
        let [role, content, parts, tool_calls] = message.fields(["role", "content", "parts", "tool_calls"]);
        if matches!(role.written(), "assistant" | "model") {
            results.clear();
        }
        for item in [vec![message], content.or(parts).items(), tool_calls.items()].concat() {
            match Part::of(item) {
                Part::Call { id, tool, arguments } => {
                    results.clear();
                    calls.entry(id.or(tool).written()).or_default().push_back((tool, arguments));
                }
                Part::Result(result) => {
                    let call =
                        calls.get_mut(result.id.or(result.tool).written()).and_then(VecDeque::pop_front);
                    let (tool, arguments) = call.unwrap_or((result.tool, Json::NULL));
                    results.push(ToolOutput { tool, arguments, labels, dialect, ..result });
                }
                Part::Other => {}
            }
        }
    }
    results.iter().for_each(|result| rows.tool_output(result));
    rows.outcome()
}

/// OpenAI sends arguments as JSON inside a string, but a custom tool's as free text.
pub fn arguments_json(arguments: Json<'_>) -> Option<Cow<'_, str>> {
    let inner = arguments.is_string().then(|| arguments.text());
    inner.filter(|text| Json::parse(text).is_ok()).or_else(|| arguments.source())
}

/// A string, or text blocks joined by line breaks. Anything else stays JSON, so nothing is lost.
pub fn output_text(output: Json<'_>) -> Option<Cow<'_, str>> {
    let texts: Vec<Json> = output.items().iter().map(|block| block.get("text")).collect();
    match output.kind() {
        Kind::Null => None,
        Kind::Array if !texts.is_empty() && texts.iter().all(|text| text.is_string()) => {
            Some(texts.iter().map(|text| text.text()).collect::<Vec<_>>().join("\n").into())
        }
        _ => Some(output.text()),
    }
}
