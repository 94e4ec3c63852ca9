//! A record of many spans, of which only some were rejected.

use super::{Listener, sandbox};

/// The spans have no ids, so the meter knows them by their places alone.
fn export() -> String {
    let span = |time: &str, tokens: u32| {
        let attributes = format!(
            r#"[{{"key":"gen_ai.request.model","value":{{"stringValue":"gpt-4o-mini"}}}},
                {{"key":"gen_ai.usage.output_tokens","value":{{"intValue":{tokens}}}}},
                {{"key":"gen_ai.usage.input_tokens","value":{{"intValue":1}}}}]"#
        );
        format!(r#"{{"startTimeUnixNano":"{time}","attributes":{attributes}}}"#).replace('\n', "")
    };
    let good = "1788264000000000000";
    let spans = [span(good, 1), span("03|04|2026", 2), span(good, 4), span("05;06;2026", 8)].join(",");
    format!(r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{spans}]}}]}}]}}"#)
}

#[test]
fn each_replay_gives_only_the_spans_that_are_still_missing() {
    for source in ["type: file, path: in.json", "type: http, listen: 0, token: {file: token}"] {
        let pipeline = |keys: &str| {
            format!(
                "name: p\nsources:\n  input: {{{source}, events: model_calls, {keys}}}\n\
                 steps:\n  usage: {{type: meter, input: input}}\n\
                 sinks:\n  raw: {{type: table, input: input}}\n  usage: {{type: table, input: usage}}\n"
            )
        };
        let sandbox = sandbox(&pipeline(""));
        match source.contains("http") {
            true => Listener::stalled(&sandbox).send(export()),
            false => sandbox.write("in.json", export()),
        }
        sandbox.run().exits(3);
        for (keys, tokens, missing) in [
            ("", "5", &["\"2,4\""][..]),
            ("time_format: '%d|%m|%Y', account: 1 / (output_tokens - 2)", "5", &["\"2,4\"", "4"]),
            ("time_format: '%d|%m|%Y'", "7", &["4"]),
            ("time_format: '%d|%m|%Y'", "7", &["4"]),
            ("time_format: '%d;%m;%Y'", "15", &[]),
        ] {
            sandbox.write("p.yaml", pipeline(keys));
            sandbox.weir(&["replay", "p.yaml"]).exits(if missing.is_empty() { 0 } else { 3 });
            let sums = "SELECT sum(output_tokens) FROM raw UNION ALL SELECT sum(output_tokens) FROM usage";
            assert_eq!(sandbox.sql(sums), [tokens; 2], "{source}, {keys}");
            assert_eq!(sandbox.sql("SELECT items FROM rejects ORDER BY 1"), missing);
        }
    }
}
