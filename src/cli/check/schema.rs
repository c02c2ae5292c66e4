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
        bodies.into_iter().flatten().for_each(|(_, body)| walk(openapi, &body["schema"], "", MAX_DEPTH, &mut found));
    }
    found
}

fn walk(openapi: &Value, schema: &Value, prefix: &str, depth: usize, found: &mut BTreeSet<String>) {
    let Some(depth) = depth.checked_sub(1).filter(|_| schema.is_object()) else { return };
    let referred = schema["$ref"].as_str().and_then(|place| openapi.pointer(place.strip_prefix('#')?));
    let variants = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    for inner in variants.chain(referred).chain([&schema["items"]]) {
        walk(openapi, inner, prefix, depth, found);
    }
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
