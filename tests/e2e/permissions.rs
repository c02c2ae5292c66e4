//! Who may do what, on every route of both ports.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;

use crate::batches::client::{BATCHES, Client, FORM_TYPE, chats, form};
use crate::support::*;

/// The plain and the managing key are `acme`'s, as are the key, the file and the batch that a path names.
const CALLERS: [&str; 6] =
    ["no key", "a plain key", "a managing key", "another tenant's managing key", "a viewer", "an admin"];

/// A method, a path, and the status for each of the [`CALLERS`].
type Row = (&'static str, &'static str, [u16; 6]);

/// The pool has no replica, so 503 shows that the caller was let in. So does 400 for a recording that is missing.
#[rustfmt::skip]
const CLIENTS_PORT: &[Row] = &[
    ("GET",    "/readyz",                    [200, 200, 200, 200, 200, 200]),
    ("POST",   "/v1/chat/completions",       [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/completions",            [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/responses",              [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/messages",               [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/messages/count_tokens",  [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/audio/transcriptions",   [401, 400, 400, 400, 401, 401]),
    ("POST",   "/v1/audio/translations",     [401, 400, 400, 400, 401, 401]),
    ("POST",   "/v1/embeddings",             [401, 503, 503, 503, 401, 401]),
    ("POST",   "/pooling",                   [401, 503, 503, 503, 401, 401]),
    ("POST",   "/classify",                  [401, 503, 503, 503, 401, 401]),
    ("POST",   "/score",                     [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/score",                  [401, 503, 503, 503, 401, 401]),
    ("POST",   "/rerank",                    [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v1/rerank",                 [401, 503, 503, 503, 401, 401]),
    ("POST",   "/v2/rerank",                 [401, 503, 503, 503, 401, 401]),
    ("POST",   "/tokenize",                  [401, 503, 503, 503, 401, 401]),
    ("POST",   "/detokenize",                [401, 503, 503, 503, 401, 401]),
    ("GET",    "/v1/models",                 [401, 200, 200, 200, 401, 401]),
    ("GET",    "/v1/models/m",               [401, 200, 200, 200, 401, 401]),
    ("GET",    "/v1/usage",                  [401, 200, 200, 200, 401, 401]),
    ("GET",    "/v1/usage?month=2026-01",    [401, 403, 200, 200, 401, 401]),
    ("GET",    "/v1/keys",                   [401, 403, 200, 200, 401, 401]),
    ("POST",   "/v1/keys",                   [401, 403, 200, 200, 401, 401]),
    ("DELETE", "/v1/keys/{key_id}",          [401, 403, 200, 404, 401, 401]),
    ("POST",   "/v1/files",                  [401, 200, 200, 200, 401, 401]),
    ("GET",    "/v1/files",                  [401, 200, 200, 200, 401, 401]),
    ("GET",    "/v1/files/{file}",           [401, 200, 200, 404, 401, 401]),
    ("GET",    "/v1/files/{file}/content",   [401, 200, 200, 404, 401, 401]),
    ("DELETE", "/v1/files/{file}",           [401, 200, 200, 404, 401, 401]),
    ("POST",   "/v1/batches",                [401, 200, 200, 404, 401, 401]),
    ("GET",    "/v1/batches",                [401, 200, 200, 200, 401, 401]),
    ("GET",    "/v1/batches/{batch}",        [401, 200, 200, 404, 401, 401]),
    ("POST",   "/v1/batches/{batch}/cancel", [401, 200, 200, 404, 401, 401]),
];

/// The gateway's file is broken, so 422 shows that an order was tried.
#[rustfmt::skip]
const ADMIN_PORT: &[Row] = &[
    ("GET",    "/healthz",                   [200, 200, 200, 200, 200, 200]),
    ("GET",    "/readyz",                    [200, 200, 200, 200, 200, 200]),
    ("GET",    "/",                          [401, 401, 401, 401, 200, 200]),
    ("GET",    "/page/main.js",              [401, 401, 401, 401, 200, 200]),
    ("GET",    "/status",                    [401, 401, 401, 401, 200, 200]),
    ("GET",    "/history",                   [401, 401, 401, 401, 200, 200]),
    ("GET",    "/requests",                  [401, 401, 401, 401, 200, 200]),
    ("GET",    "/crowd?pool=p&at=2026-01-01T00:00:00Z", [401, 401, 401, 401, 200, 200]),
    ("GET",    "/decisions",                 [401, 401, 401, 401, 200, 200]),
    ("GET",    "/metrics",                   [401, 401, 401, 401, 200, 200]),
    ("GET",    "/audit",                     [401, 401, 401, 401, 200, 200]),
    ("GET",    "/keys",                      [401, 401, 401, 401, 200, 200]),
    ("POST",   "/keys",                      [401, 401, 401, 401, 403, 200]),
    ("PATCH",  "/keys/{key_id}",             [401, 401, 401, 401, 403, 200]),
    ("DELETE", "/keys/{key_id}",             [401, 401, 401, 401, 403, 200]),
    ("GET",    "/tenants",                   [401, 401, 401, 401, 200, 200]),
    ("PUT",    "/tenants/{name}",            [401, 401, 401, 401, 403, 200]),
    ("PATCH",  "/tenants/{name}",            [401, 401, 401, 401, 403, 200]),
    ("DELETE", "/tenants/{name}",            [401, 401, 401, 401, 403, 200]),
    ("POST",   "/drain?replica={replica}",   [401, 401, 401, 401, 403, 200]),
    ("POST",   "/restore?replica={replica}", [401, 401, 401, 401, 403, 200]),
    ("POST",   "/reload",                    [401, 401, 401, 401, 403, 422]),
    ("POST",   "/upgrade",                   [401, 401, 401, 401, 403, 422]),
];

struct Scene {
    gateway: Gateway,
    replica: Mock,
    /// Of the [`CALLERS`].
    keys: [String; 6],
}

/// What a call may name.
struct Things {
    key_id: String,
    file: String,
    batch: String,
}

impl Scene {
    fn new() -> Self {
        let replica = Mock::start();
        let tables = [
            pool(&[""; 0]),
            format!("[pools.spare]\nmodel = 'spare'\nreplicas = ['{}']\n", replica.url),
            tenant("acme", ""),
            tenant("other", ""),
            admin("viewer", "viewer"),
            admin("admin", "admin"),
        ];
        let gateway = Gateway::start(&format!("{STATE}{}{JOURNAL}{BATCHES}", tables.concat()));
        let [[managing, _], [others, _]] =
            ["acme", "other"].map(|name| gateway.add_key(&format!("--tenant {name} --manage --token admin")));
        gateway.rewrite("broken");
        let keys = ["", "acme", &managing, &others, "viewer", "admin"].map(str::to_owned);
        Self { gateway, replica, keys }
    }

    fn new_things(&self) -> Things {
        let key = self.send(&self.gateway.admin, "admin", "POST /keys", "", r#"{"tenant": "acme"}"#).json();
        let client = Client { gateway: &self.gateway, key: "acme" };
        let key_id = key["key_id"].as_str().unwrap().to_owned();
        Things { key_id, file: client.upload(chats(1)), batch: client.start(chats(1), json!({})) }
    }

    fn send(&self, address: &str, key: &str, line: &str, headers: &str, body: &str) -> Message {
        let key = if key.is_empty() { String::new() } else { bearer(key) };
        let headers =
            format!("Host: localhost\r\nX-Expediter-Order: 1\r\n{key}{headers}Content-Length: {}", body.len());
        Connection::open(address).send(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}")).reply()
    }

    fn call(&self, address: &str, key: &str, method: &str, path: &str, things: &Things) -> Message {
        let mut headers = "";
        let body = match (method, path) {
            ("GET" | "DELETE", _) => String::new(),
            ("POST", "/v1/files") => {
                headers = FORM_TYPE;
                String::from_utf8(form("batch", chats(1).as_bytes())).unwrap()
            }
            ("POST", "/v1/batches") => {
                json!({"input_file_id": things.file, "endpoint": CHAT, "completion_window": "24h"}).to_string()
            }
            ("POST", "/keys") => json!({"tenant": "acme"}).to_string(),
            _ if shard::api::route::Route::at(path).is_some() => chat(json!({})).to_string(),
            _ => "{}".to_owned(),
        };
        let path = path.replace("{key_id}", &things.key_id).replace("{name}", "new");
        let path = path.replace("{file}", &things.file).replace("{batch}", &things.batch);
        let path = path.replace("{replica}", &self.replica.url);
        self.send(address, key, &format!("{method} {path}"), headers, &body)
    }

    fn audit_length(&self) -> usize {
        self.send(&self.gateway.admin, "viewer", "GET /audit", "", "").json()["audit"].as_array().unwrap().len()
    }
}

#[test]
fn each_caller_can_do_what_the_table_says_and_no_more() {
    let scene = Scene::new();
    let mut things = scene.new_things();
    for (address, rows) in [(&scene.gateway.address, CLIENTS_PORT), (&scene.gateway.admin, ADMIN_PORT)] {
        for (method, path, statuses) in rows {
            for ((caller, key), &expected) in CALLERS.iter().zip(&scene.keys).zip(statuses) {
                let records = scene.audit_length();
                let reply = scene.call(address, key, method, path, &things);
                let what = format!("{method} {path} with {caller}: {}", reply.text());
                assert_eq!(reply.status(), expected, "{what}");
                if matches!(expected, 401 | 403 | 404) {
                    assert_eq!(scene.audit_length(), records, "{what}");
                }
                if caller.starts_with("another") && expected == 200 {
                    let acmes = ["acme", &things.key_id, &things.file, &things.batch];
                    assert!(!acmes.iter().any(|name| reply.text().contains(name)), "{what}");
                }
                let has_used_them_up = expected == 200 && (*method == "DELETE" || path.ends_with("/cancel"));
                if has_used_them_up {
                    things = scene.new_things();
                }
            }
        }
    }

    // A method that has no row must not be there.
    for (address, rows, key) in [(&scene.gateway.address, CLIENTS_PORT, 2), (&scene.gateway.admin, ADMIN_PORT, 5)] {
        for path in BTreeSet::from_iter(rows.iter().map(|row| row.1)) {
            for method in ["GET", "POST", "PUT", "PATCH", "DELETE"] {
                if !rows.iter().any(|row| (row.0, bare(row.1)) == (method, bare(path))) {
                    let status = scene.call(address, &scene.keys[key], method, path, &things).status();
                    assert_eq!(status, if path == "/readyz" && key == 2 { 404 } else { 405 }, "{method} {path}");
                }
            }
        }
    }
}

fn bare(path: &str) -> &str {
    path.split_once('?').map_or(path, |(bare, _)| bare)
}

/// The text between each pair of quotes.
fn literals(code: &str) -> impl Iterator<Item = &str> {
    code.lines().flat_map(|line| line.split('"').skip(1).step_by(2))
}

#[test]
fn every_route_in_the_code_has_a_row() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |file: &Path| std::fs::read_to_string(root.join(file)).unwrap();
    let mut admin_paths = BTreeSet::new();
    for file in walkdir::WalkDir::new(root.join("src/admin")).into_iter().map(Result::unwrap) {
        if file.path().extension().is_some_and(|extension| extension == "rs") {
            let code = read(file.path());
            let paths = code.split(".route(").skip(1).filter(|rest| rest.trim_start().starts_with('"'));
            admin_paths.extend(paths.filter_map(|rest| literals(rest).next()).map(str::to_owned));
        }
    }
    // The page's files are added in a loop.
    let rows = ADMIN_PORT.iter().map(|row| bare(row.1)).filter(|path| *path != "/" && !path.starts_with("/page/"));
    assert_eq!(admin_paths, rows.map(str::to_owned).collect());

    // These are not relayed, and only have an error of their own.
    let known_to_be_missing = ["/v1/responses/", "/v1/conversations"];
    for path in literals(&read("shard/src/api/route.rs".as_ref())).filter(|text| text.starts_with('/')) {
        let has_row = CLIENTS_PORT.iter().any(|row| row.1 == path || (path.ends_with('/') && row.1.starts_with(path)));
        assert!(has_row || known_to_be_missing.contains(&path), "{path}");
    }
    let batch_api = read("src/batches/api/mod.rs".as_ref());
    let arms = Vec::from_iter(batch_api.lines().filter_map(|line| line.trim().strip_prefix("([")?.split(']').next()));
    assert!(!arms.is_empty());
    for part in arms.into_iter().flat_map(literals) {
        assert!(CLIENTS_PORT.iter().any(|row| row.1.split('/').any(|own| own == part)), "{part}");
    }
}
