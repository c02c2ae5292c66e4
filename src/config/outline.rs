//! What a file sets, without the values, so that a reload can say what it changed.

use std::collections::BTreeMap;

use toml::{Table, Value};

/// A longer list says less.
const MAX_NAMED: usize = 12;

/// A hash of each setting by its dotted name. A tenant's table counts as one setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outline(BTreeMap<String, u64>);

impl Outline {
    pub fn of(file: &Table) -> Self {
        let mut outline = Self::default();
        for (name, value) in file {
            let levels = if name == "pools" { 2 } else { 1 };
            outline.add(name.clone(), value, levels);
        }
        outline
    }

    /// A table is taken apart down to `levels` below `name`.
    fn add(&mut self, name: String, value: &Value, levels: u32) {
        match value.as_table() {
            Some(table) if levels > 0 => {
                for (key, value) in table {
                    self.add(format!("{name}.{key}"), value, levels - 1);
                }
            }
            _ => {
                let hash = ahash::RandomState::with_seeds(0, 0, 0, 0).hash_one(value.to_string());
                self.0.insert(name, hash);
            }
        }
    }

    pub fn changes_since(&self, Self(old): &Self) -> String {
        let mut added = Vec::new();
        let mut changed = Vec::new();
        for (name, hash) in &self.0 {
            match old.get(name) {
                None => added.push(name.as_str()),
                Some(old_hash) if old_hash != hash => changed.push(name.as_str()),
                Some(_) => {}
            }
        }
        let removed = old.keys().filter(|name| !self.0.contains_key(*name)).map(String::as_str).collect();

        let mut changes = Vec::new();
        for (verb, names) in [("added", added), ("changed", changed), ("removed", removed)] {
            if !names.is_empty() {
                changes.push(format!("{verb} {}", short_list(&names)));
            }
        }
        if changes.is_empty() { "no setting has changed".to_owned() } else { changes.join("; ") }
    }
}

fn short_list(names: &[&str]) -> String {
    if names.len() <= MAX_NAMED {
        return names.join(", ");
    }
    format!("{} and {} more", names[..MAX_NAMED].join(", "), names.len() - MAX_NAMED)
}
