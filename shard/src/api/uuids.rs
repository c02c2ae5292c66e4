//! The `uuid`s that a client gives its media. vLLM keys a cache that all tenants share by them.

use crate::wire::json::{Json, Object};

/// Every field that can hold content parts.
const FIELDS: [&str; 11] = [
    "messages",
    "input",
    "previous_input_messages",
    "query",
    "queries",
    "documents",
    "items",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
];

/// Passes on the value of each `uuid`, which lies in the body.
pub fn find<'a>(body: &Object<'a>, found: &mut impl FnMut(Json<'a>)) {
    if !body.may_have_uuid {
        return;
    }
    for field in FIELDS {
        find_in(body.get(field), 2, found);
    }
}

/// `holder` is something with parts, or up to `lists` levels of lists of such things.
fn find_in<'a>(holder: Json<'a>, lists: u32, found: &mut impl FnMut(Json<'a>)) {
    if lists > 0 {
        for item in holder.items() {
            find_in(item, lists - 1, found);
        }
    }
    for (key, parts) in holder.members() {
        if key != "content" && key != "output" {
            continue;
        }
        for (key, value) in parts.items().flat_map(Json::members) {
            if key == "uuid" && !value.is_null() {
                found(value);
            }
        }
    }
}
