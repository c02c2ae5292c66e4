//! The JSON of a chat request, written straight into its buffer.

use std::fmt::Write;

use bytes::Bytes;

use super::Plan;
use crate::workload::{Request, Role};

/// The prose averages under six bytes a token, so a buffer of this size seldom grows.
const BYTES_PER_TOKEN: usize = 7;
const PARAMETERS: &str = concat!(
    r#"{"type":"object","properties":{"path":{"type":"string","description":"The file to work on"},"#,
    r#""limit":{"type":"integer","minimum":1},"mode":{"type":"string","enum":["read","write"]}},"required":["path"]}"#
);

pub fn chat(request: &Request, plan: &Plan) -> Bytes {
    let adapter = request.adapter.and_then(|adapter| plan.adapters.get(adapter as usize));
    let model = serde_json::Value::from(adapter.unwrap_or(&plan.model).as_str());
    let mut json = String::with_capacity(512 + request.prompt_tokens() as usize * BYTES_PER_TOKEN);
    // Writing to a string cannot fail.
    let _ = write!(json, r#"{{"model":{model},"max_tokens":{},"#, request.output.tokens);
    if plan.ignore_eos {
        json.push_str(r#""ignore_eos":true,"#);
    }
    if plan.is_streamed {
        json.push_str(r#""stream":true,"stream_options":{"include_usage":true},"#);
    }
    let (tools, turns) = request.prompt.split_at(request.prompt.partition_point(|segment| segment.role == Role::Tool));
    for (index, tool) in tools.iter().enumerate() {
        let opening = if index == 0 { r#""tools":["# } else { "," };
        let _ = write!(json, r#"{opening}{{"type":"function","function":{{"name":"tool_{index}","description":""#);
        plan.prose.write(std::slice::from_ref(tool), &mut json);
        let _ = write!(json, r#"","parameters":{PARAMETERS}}}}}{}"#, if index + 1 == tools.len() { "]," } else { "" });
    }
    json.push_str(r#""messages":["#);
    for (index, message) in turns.chunk_by(|a, b| a.role == b.role).enumerate() {
        if index > 0 {
            json.push(',');
        }
        json.push_str(match message[0].role {
            Role::System | Role::Tool => r#"{"role":"system","content":""#,
            Role::User => r#"{"role":"user","content":""#,
            Role::Assistant => r#"{"role":"assistant","content":""#,
        });
        plan.prose.write(message, &mut json);
        json.push_str(r#""}"#);
    }
    json.push_str("]}");
    json.into()
}
