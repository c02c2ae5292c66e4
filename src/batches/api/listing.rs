//! One page of a list, as OpenAI's SDKs ask for it.

use std::io::{self, ErrorKind};

use serde_json::{Value, json};

use super::call::{Failure, invalid};

pub struct Listing {
    after: Option<String>,
    limit: usize,
    is_oldest_first: bool,
    pub purpose: Option<String>,
}

impl Listing {
    pub fn parse(query: &str, default_limit: usize, max_limit: usize) -> Result<Self, Failure> {
        let mut listing = Self { after: None, limit: default_limit, is_oldest_first: false, purpose: None };
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()).filter(|(_, value)| !value.is_empty()) {
            match (&*name, &*value) {
                ("after", id) => listing.after = Some(id.to_owned()),
                ("purpose", purpose) => listing.purpose = Some(purpose.to_owned()),
                ("order", "asc") => listing.is_oldest_first = true,
                ("order", "desc") => listing.is_oldest_first = false,
                ("order", _) => return Err(invalid("order", "`asc` or `desc`")),
                ("limit", limit) => {
                    let limit = limit.parse().ok().filter(|limit| (1..=max_limit).contains(limit));
                    listing.limit = limit.ok_or_else(|| invalid("limit", &format!("from 1 to {max_limit}")))?;
                }
                _ => {}
            }
        }
        Ok(listing)
    }

    /// `ids` are in order of age, so `after` keeps its place even if it has been deleted meanwhile.
    pub fn page(&self, mut ids: Vec<String>, show: impl Fn(&str) -> io::Result<Option<Value>>) -> io::Result<Value> {
        if let Some(after) = &self.after {
            ids.retain(|id| if self.is_oldest_first { id > after } else { id < after });
        }
        if !self.is_oldest_first {
            ids.reverse();
        }
        let mut data = Vec::new();
        for id in ids {
            match show(&id) {
                Ok(shown) => data.extend(shown),
                // One damaged entry must not hide the rest. The sweep reports it.
                Err(error) if error.kind() == ErrorKind::InvalidData => {}
                Err(error) => return Err(error),
            }
            if data.len() > self.limit {
                break;
            }
        }
        let has_more = data.len() > self.limit;
        data.truncate(self.limit);
        let first_id = data.first().map(|item| item["id"].clone());
        let last_id = data.last().map(|item| item["id"].clone());
        let mut page = json!({"object": "list", "first_id": first_id, "last_id": last_id, "has_more": has_more});
        page["data"] = data.into();
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_starts_after_its_cursor_even_if_that_is_gone() {
        for (query, expected) in [
            ("", ("e", "d", true)),
            ("after=c", ("b", "a", false)),
            ("after=c&order=asc&limit=1", ("d", "d", true)),
            ("order=asc&limit=4&after=", ("a", "e", false)),
        ] {
            let ids = ["a", "b", "d", "e"].map(str::to_owned).into();
            let page = Listing::parse(query, 2, 4).ok().unwrap().page(ids, |id| Ok(Some(json!({"id": id})))).unwrap();
            assert_eq!(json!([page["first_id"], page["last_id"], page["has_more"]]), json!(expected), "{query}");
        }
        assert!(["limit=0", "limit=5", "limit=x", "order=up"].iter().all(|query| Listing::parse(query, 2, 4).is_err()));
    }
}
