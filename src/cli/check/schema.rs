//! Finds the fields of a replica's requests whose cost we do not know, in its `/openapi.json`.

use std::collections::BTreeSet;

use serde_json::Value;
use shard::api::route::RELAYED;
use shard::vllm::class_of;

/// References may go round in a circle.
const MAX_DEPTH: usize = 16;

pub fn unclassed_fields(openapi: &Value) -> BTreeSet<String> {
    fields(openapi).into_iter().filter(|field| class_of(field).is_none()).collect()
}

/// Those of every relayed route that the replica has.
fn fields(openapi: &Value) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for route in &RELAYED {
        let bodies = openapi["paths"][route.path]["post"]["requestBody"]["content"].as_object();
        for (_, body) in bodies.into_iter().flatten() {
            walk(openapi, &body["schema"], "", MAX_DEPTH, &mut found);
        }
    }
    found
}

fn walk(openapi: &Value, schema: &Value, prefix: &str, depth: usize, found: &mut BTreeSet<String>) {
    if depth == 0 || !schema.is_object() {
        return;
    }
    let depth = depth - 1;
    for key in ["anyOf", "oneOf", "allOf"] {
        for variant in schema[key].as_array().into_iter().flatten() {
            walk(openapi, variant, prefix, depth, found);
        }
    }
    if let Some(referred) = schema["$ref"].as_str().and_then(|place| openapi.pointer(place.strip_prefix('#')?)) {
        walk(openapi, referred, prefix, depth, found);
    }
    walk(openapi, &schema["items"], prefix, depth, found);
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        found.insert(format!("{prefix}{name}"));
        if prefix.is_empty() && name == "messages" {
            walk(openapi, inner, "messages.", depth, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_the_engines_requests_is_classed() {
        let mut openapi: Value =
            serde_json::from_str(include_str!("../../../tests/captures/openapi-0.35.json")).unwrap();
        assert!(RELAYED.iter().all(|route| openapi["paths"][route.path].is_object()));
        assert!(
            ["suffix", "hotwords", "text_2", "messages.refusal"].iter().all(|field| fields(&openapi).contains(*field))
        );
        assert_eq!(unclassed_fields(&openapi), BTreeSet::new());
        openapi["components"]["schemas"]["CompletionRequest"]["properties"]["preface"] = true.into();
        assert_eq!(unclassed_fields(&openapi), BTreeSet::from(["preface".to_owned()]));
    }
}
