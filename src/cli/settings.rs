//! Reads the `KEY=VALUE` arguments of `tenant set`, `key add` and `key set`.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

const QUOTES: [char; 2] = ['"', '\''];
/// What a key has beside its limits.
const KEY_TERMS: [&str; 4] = ["label", "expires", "tier", "manage"];

/// Reads each as a line of TOML, where text needs no quotes. With no value, it takes the key away.
pub fn read_settings(settings: &[String]) -> Result<Value> {
    let mut table = json!({});
    for setting in settings {
        let (key, text) = setting.split_once('=').with_context(|| format!("write {setting:?} as KEY=VALUE"))?;
        let key = key.trim();
        let mut place = &mut table;
        for part in key.split('.') {
            ensure!(place.is_object() || place.is_null(), "`{key}` is inside a setting that is no table");
            place = &mut place[part];
        }
        *place = read_value(key, text.trim());
    }
    Ok(table)
}

/// The same for a key, whose limits have a table of their own in the API.
pub fn read_key_settings(settings: &[String]) -> Result<Value> {
    let mut terms = json!({});
    for (name, value) in read_settings(settings)?.as_object().into_iter().flatten() {
        if KEY_TERMS.contains(&name.as_str()) {
            terms[name] = value.clone();
        } else {
            terms["limits"][name] = value.clone();
        }
    }
    Ok(terms)
}

fn read_value(key: &str, text: &str) -> Value {
    if text.is_empty() {
        return Value::Null;
    }
    match (key, read_literal(text)) {
        ("pools" | "key_sha256", Some(list @ Value::Array(_))) => list,
        ("pools" | "key_sha256", _) => {
            text.trim_matches(['[', ']']).split(',').map(|name| name.trim().trim_matches(QUOTES)).collect()
        }
        ("tier" | "expires", _) => text.trim_matches(QUOTES).into(),
        ("label", _) => text.into(),
        ("budget", None) if let Some((amount, per)) = text.split_once('/') => json!({"amount": amount, "per": per}),
        (_, Some(literal)) => literal,
        (_, None) => text.into(),
    }
}

/// A value as TOML or JSON writes it.
fn read_literal(text: &str) -> Option<Value> {
    if let Ok(toml) = text.parse::<toml::Value>()
        && let Ok(value) = serde_json::to_value(toml)
    {
        return Some(value);
    }
    serde_json::from_str(text).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_a_shell_leaves_them() {
        let read =
            |settings: &[&str]| read_settings(&Vec::from_iter(settings.iter().map(|it| it.to_string()))).unwrap();
        let expected = json!({"tier": "1", "pools": ["a", "b"], "max_in_flight": 1000, "burst_tokens": null});
        for pools in ["pools=a,b", "pools=[a, b]", r#"pools=["a","b"]"#] {
            assert_eq!(read(&["tier=1", pools, "max_in_flight = 1_000", "burst_tokens="]), expected);
        }
        for budget in
            [&["budget.amount='5'", "budget.per=day"][..], &["budget=5/day"], &["budget={amount='5',per='day'}"]]
        {
            assert_eq!(read(budget), json!({"budget": {"amount": "5", "per": "day"}}));
        }
    }
}
