//! A replica that answers probes by itself, and hands each other request to the test to answer.

use std::collections::HashMap;
use std::io::{BufRead, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{Connection, Message, PATIENCE};

/// By path: a status and a body, or `None` to never answer.
type Pages = Arc<Mutex<HashMap<String, Option<(u16, String)>>>>;

pub struct Mock {
    pub url: String,
    pages: Pages,
    exchanges: Receiver<Exchange>,
}

/// One request and its connection. Dropping it closes the connection.
pub struct Exchange {
    pub request: Message,
    pub connection: Connection,
    /// Whether an earlier request came over the same connection.
    pub is_reused: bool,
    pages: Pages,
    exchanges: Sender<Exchange>,
}

impl Mock {
    pub fn start() -> Self {
        Self::serving(1).pop().unwrap()
    }

    /// Several replicas, for tests that take requests from whichever gets them: all come to the first.
    pub fn serving(count: usize) -> Vec<Self> {
        let (sender, receiver) = channel();
        let mut receiver = Some(receiver);
        let start = |_| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            let mock = Self { url, pages: Pages::default(), exchanges: receiver.take().unwrap_or_else(|| channel().1) };
            mock.set_page("/health", 200, "");
            mock.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "max_model_len": 4096}]}).to_string());
            mock.set_page("/metrics", 200, "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n");
            let (pages, sender) = (Arc::clone(&mock.pages), sender.clone());
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    serve(Connection::over(stream), false, Arc::clone(&pages), sender.clone());
                }
            });
            mock
        };
        (0..count).map(start).collect()
    }

    pub fn set_page(&self, path: &str, status: u16, body: &str) {
        self.pages.lock().unwrap().insert(path.to_owned(), Some((status, body.to_owned())));
    }

    pub fn freeze_page(&self, path: &str) {
        self.pages.lock().unwrap().insert(path.to_owned(), None);
    }

    #[track_caller]
    pub fn next(&self) -> Exchange {
        self.exchanges.recv_timeout(PATIENCE).expect("no request reached the replica")
    }

    pub fn is_untouched(&self) -> bool {
        matches!(self.exchanges.try_recv(), Err(TryRecvError::Empty))
    }
}

fn serve(mut connection: Connection, is_reused: bool, pages: Pages, exchanges: Sender<Exchange>) {
    std::thread::spawn(move || {
        // A connection that lies idle past our patience is no failure.
        while connection.0.fill_buf().is_ok()
            && let Some(head) = connection.try_head()
        {
            let Some(path) = head.start_line.strip_prefix("GET ").and_then(|rest| rest.split(' ').next()) else {
                let request = connection.finish(head);
                let _ = exchanges.clone().send(Exchange { request, connection, is_reused, pages, exchanges });
                return;
            };
            let page = pages.lock().unwrap().get(path).cloned().unwrap_or(Some((404, String::new())));
            if let Some((status, body)) = page {
                let _ = connection.0.get_mut().write_all(response(status, "", &body).as_bytes());
            }
        }
    });
}

fn response(status: u16, headers: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} X\r\ncontent-type: application/json\r\n{headers}content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

impl Exchange {
    pub const ROLE: &str = r#"{"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#;
    pub const STREAM_HEAD: &str =
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

    pub fn token(text: &str) -> String {
        json!({"choices": [{"index": 0, "delta": {"content": text}}]}).to_string()
    }

    pub fn usage(input_tokens: u64, output_tokens: u64) -> Value {
        json!({"choices": [], "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}})
    }

    /// The URL of the replica that got the request.
    pub fn replica(&self) -> String {
        format!("http://{}", self.request.header("host").unwrap())
    }

    pub fn respond(mut self, status: u16, headers: &str, body: &(impl ToString + ?Sized)) {
        self.connection.send(response(status, headers, &body.to_string()));
        self.keep_alive();
    }

    /// A whole unstreamed answer.
    pub fn answer(self) {
        self.respond(200, "", &Self::usage(7, 3));
    }

    pub fn begin_stream(mut self) -> Self {
        self.connection.send(Self::STREAM_HEAD);
        self
    }

    pub fn chunk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.connection.send([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat());
        self
    }

    pub fn event(&mut self, data: impl std::fmt::Display) -> &mut Self {
        self.chunk(format!("data: {data}\n\n"))
    }

    /// Sends the counts, `[DONE]` and the end of the body.
    pub fn end_stream(mut self, input_tokens: u64, output_tokens: u64) {
        self.event(Self::usage(input_tokens, output_tokens)).event("[DONE]").chunk("");
        self.keep_alive();
    }

    fn keep_alive(self) {
        serve(self.connection, true, self.pages, self.exchanges);
    }
}
