//! A blocking HTTP client that keeps the framing of what it reads.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use expediter_loadgen::sim::{Fleet, Settings};
use serde_json::Value;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// One replica of the model `smol`, on a port that the kernel chooses.
pub fn settings() -> Settings {
    Settings { listen: "127.0.0.1:0".parse().unwrap(), model: "smol".into(), ..Settings::default() }
}

pub fn start(settings: Settings) -> Fleet {
    Fleet::start(settings, None).unwrap()
}

pub struct Client(pub BufReader<TcpStream>);

pub struct Response {
    pub status: u16,
    headers: Vec<(String, String)>,
    /// One for a body with a length.
    pub chunks: Vec<String>,
}

impl Client {
    pub fn new(fleet: &Fleet) -> Self {
        Self::connect(&fleet.urls()[0])
    }

    pub fn connect(url: &str) -> Self {
        let stream = TcpStream::connect(url.strip_prefix("http://").unwrap()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, request: &[u8]) {
        self.0.get_mut().write_all(request).unwrap();
    }

    pub fn send_json(&mut self, path: &str, body: &Value) {
        let body = body.to_string();
        let head = "HTTP/1.1\r\nHost: sim\r\nContent-Type: application/json";
        self.send(format!("POST {path} {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes());
    }

    pub fn post(&mut self, path: &str, body: &Value) -> Response {
        self.send_json(path, body);
        Response::read(&mut self.0)
    }

    pub fn get(&mut self, path: &str) -> Response {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: sim\r\n\r\n").as_bytes());
        Response::read(&mut self.0)
    }

    pub fn metric(&mut self, name: &str) -> f64 {
        let page = self.get("/metrics").text();
        let line = page.lines().find(|line| line.starts_with(name)).unwrap_or_else(|| panic!("no {name} in {page}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn await_metric(&mut self, name: &str, value: f64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed() < PATIENCE, "{name} never reached {value}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn is_closed(&mut self) -> bool {
        self.0.read_to_end(&mut Vec::new()).is_ok()
    }
}

impl Response {
    pub fn read_head(reader: &mut impl BufRead) -> Self {
        let status = line(reader).split(' ').nth(1).unwrap().parse().unwrap();
        let headers = std::iter::from_fn(|| {
            line(reader).split_once(": ").map(|(name, value)| (name.to_ascii_lowercase(), value.to_owned()))
        });
        Self { status, headers: headers.collect(), chunks: Vec::new() }
    }

    pub fn read(reader: &mut impl BufRead) -> Self {
        let mut response = Self::read_head(reader);
        response.chunks = match response.header("content-length") {
            Some(length) => vec![exactly(reader, length.parse().unwrap())],
            None => std::iter::from_fn(|| chunk(reader)).collect(),
        };
        response
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str())
    }

    pub fn text(&self) -> String {
        self.chunks.concat()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// Checks that each chunk is one event and that the last is `[DONE]`, and parses the others.
    pub fn events(&self) -> Vec<Value> {
        let (last, events) = self.chunks.split_last().unwrap();
        assert_eq!(last, "data: [DONE]\n\n");
        let data = events.iter().map(|event| event.strip_prefix("data: ").unwrap().strip_suffix("\n\n").unwrap());
        data.map(|json| serde_json::from_str(json).unwrap()).collect()
    }
}

pub fn chunk(reader: &mut impl BufRead) -> Option<String> {
    let length = usize::from_str_radix(&line(reader), 16).unwrap();
    let data = exactly(reader, length);
    assert_eq!(line(reader), "");
    (length > 0).then_some(data)
}

fn line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line.strip_suffix("\r\n").expect("a line ends with CRLF").to_owned()
}

fn exactly(reader: &mut impl BufRead, length: usize) -> String {
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}
