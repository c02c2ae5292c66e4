//! A tenant's calls to the Batch API.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

pub const BATCHES: &str = "[batches]\npath = 'batches'\n";
pub const FORM_TYPE: &str = "Content-Type: multipart/form-data; boundary=cut\r\n";

pub struct Client<'a> {
    pub gateway: &'a Gateway,
    pub key: &'a str,
}

/// The tenants `a` and `b`, a journal and a folder of batches. `settings` go on with `[batches]`.
pub fn config(urls: &[impl AsRef<str>], settings: &str) -> String {
    [&pool(urls), &tenant("a", ""), &tenant("b", ""), JOURNAL, BATCHES, settings, "\n"].concat()
}

pub fn line(custom_id: &str, url: &str, body: &Value) -> String {
    json!({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).to_string()
}

/// Chats whose `custom_id` and `user` are their index.
pub fn chats(count: usize) -> String {
    let chat = |id: String| line(&id, CHAT, &chat(json!({"max_tokens": 2, "user": id}))) + "\n";
    (0..count).map(|index| chat(index.to_string())).collect()
}

pub fn form(purpose: &str, content: &[u8]) -> Vec<u8> {
    let start = format!(
        "--cut\r\nContent-Disposition: form-data; name=\"purpose\"\r\n\r\n{purpose}\r\n\
         --cut\r\nContent-Disposition: form-data; name=\"file\"; filename=\"../<b>.jsonl\"\r\n\r\n"
    );
    [start.as_bytes(), content, b"\r\n--cut--\r\n"].concat()
}

pub fn id_of(object: &Value) -> String {
    object["id"].as_str().unwrap_or_else(|| panic!("there is no id in {object}")).to_owned()
}

/// The records in a gateway's folder that bill something.
pub fn bills(folder: &Path) -> Vec<Value> {
    let files = std::fs::read_dir(folder.join("usage")).unwrap().map(|file| file.unwrap().path());
    let segments = files.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    let text: String = segments.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let records = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    records.filter(|record| record["input_tokens"] != 0).collect()
}

pub fn distinct(objects: &[Value], field: &str) -> BTreeSet<String> {
    objects.iter().map(|object| object[field].as_str().unwrap().to_owned()).collect()
}

impl<'a> Client<'a> {
    /// For the tenant `a`.
    pub fn of(gateway: &'a Gateway) -> Self {
        Self { gateway, key: "a" }
    }

    pub fn call(&self, method: &str, path: &str, body: &str) -> Message {
        let request = post_bytes(path, &bearer(self.key), body).replacen("POST", method, 1);
        self.gateway.connect().send(request).reply()
    }

    pub fn get(&self, path: &str) -> Message {
        self.call("GET", path, "")
    }

    /// Sends only the head. Each line of `headers` ends in CRLF.
    pub fn begin_upload(&self, headers: &str) -> Connection {
        let mut connection = self.gateway.connect();
        connection
            .send(format!("POST /v1/files HTTP/1.1\r\nHost: test\r\n{}{FORM_TYPE}{headers}\r\n", bearer(self.key)));
        connection
    }

    pub fn send_form(&self, form: &[u8]) -> Message {
        self.begin_upload(&format!("Content-Length: {}\r\n", form.len())).send(form).reply()
    }

    pub fn upload(&self, content: impl AsRef<[u8]>) -> String {
        id_of(&self.send_form(&form("batch", content.as_ref())).json())
    }

    /// A batch of chats, unless `fields` say otherwise.
    pub fn create(&self, file: &str, fields: Value) -> Message {
        let mut body = json!({"input_file_id": file, "endpoint": CHAT, "completion_window": "24h"});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.call("POST", "/v1/batches", &body.to_string())
    }

    pub fn start(&self, content: impl AsRef<[u8]>, fields: Value) -> String {
        id_of(&self.create(&self.upload(content), fields).json())
    }

    pub fn batch(&self, id: &str) -> Value {
        self.get(&format!("/v1/batches/{id}")).json()
    }

    pub fn cancel(&self, id: &str) -> Message {
        self.call("POST", &format!("/v1/batches/{id}/cancel"), "")
    }

    #[track_caller]
    pub fn await_completed_lines(&self, id: &str, count: u64) {
        let has_them = || self.batch(id)["request_counts"]["completed"].as_u64().unwrap() >= count;
        eventually("enough lines are completed", || has_them().then_some(()));
    }

    #[track_caller]
    pub fn await_end(&self, id: &str, status: &str) -> Value {
        let has_ended =
            |batch: &Value| ["completed", "failed", "expired", "cancelled"].iter().any(|end| batch["status"] == *end);
        let batch = eventually("the batch ends", || Some(self.batch(id)).filter(has_ended));
        assert_eq!(batch["status"], status, "{batch}");
        assert!(batch[format!("{status}_at")].is_u64(), "{batch}");
        batch
    }

    /// The lines of a batch's `output` or `error` file, in the order of the input.
    pub fn results(&self, batch: &Value, kind: &str) -> Vec<Value> {
        let Some(file) = batch[format!("{kind}_file_id")].as_str() else { return Vec::new() };
        let content = self.get(&format!("/v1/files/{file}/content"));
        let mut results: Vec<Value> = content.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        results.sort_by_key(|result| result["line"].as_u64());
        results
    }
}
