//! HTTP over a blocking socket, sharing no code with the gateway.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::PATIENCE;

pub struct Connection(pub BufReader<TcpStream>);

#[derive(Debug, Default)]
pub struct Message {
    pub start_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

/// A POST with `headers`, each line of which ends in CRLF.
pub fn post_bytes(path: &str, headers: &str, body: &(impl ToString + ?Sized)) -> String {
    let body = body.to_string();
    format!("POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

impl Connection {
    pub fn open(address: &str) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// Gives `None` if the connection ends first.
    pub fn try_head(&mut self) -> Option<Message> {
        let mut message = Message { start_line: self.line()?, ..Message::default() };
        while let Some((name, value)) = self.line()?.split_once(':') {
            message.headers.push((name.to_lowercase(), value.trim().to_owned()));
        }
        Some(message)
    }

    pub fn head(&mut self) -> Message {
        self.try_head().expect("the connection ended before a head")
    }

    /// Reads the rest of the body that belongs to `message`.
    pub fn finish(&mut self, mut message: Message) -> Message {
        if message.header("transfer-encoding").is_some() {
            while let Some(chunk) = self.chunk() {
                message.body.extend(chunk.bytes());
            }
        } else if let Some(length) = message.header("content-length") {
            message.body = vec![0; length.parse().unwrap()];
            self.0.read_exact(&mut message.body).unwrap();
        } else if message.start_line.starts_with("HTTP/") {
            self.0.read_to_end(&mut message.body).unwrap();
        }
        message
    }

    pub fn reply(&mut self) -> Message {
        let head = self.head();
        self.finish(head)
    }

    /// Gives `None` at the last chunk.
    pub fn chunk(&mut self) -> Option<String> {
        let size = usize::from_str_radix(&self.line().expect("the body was cut short"), 16).unwrap();
        let mut chunk = vec![0; size + 2];
        self.0.read_exact(&mut chunk).unwrap();
        assert_eq!(chunk.split_off(size), b"\r\n");
        (size > 0).then(|| String::from_utf8(chunk).unwrap())
    }

    #[track_caller]
    pub fn expect_close(&mut self) {
        match self.0.read(&mut [0]) {
            Ok(0) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {}
            other => panic!("the connection did not close: {other:?}"),
        }
    }

    /// Does not wait.
    pub fn has_closed(&mut self) -> bool {
        self.0.get_ref().set_nonblocking(true).unwrap();
        let peeked = self.0.get_ref().peek(&mut [0]).map_err(|error| error.kind());
        self.0.get_ref().set_nonblocking(false).unwrap();
        matches!(peeked, Ok(0) | Err(ErrorKind::ConnectionReset))
    }

    fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line).map_err(|error| error.kind()) {
            Ok(_) => line.strip_suffix("\r\n").map(str::to_owned),
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => panic!("the connection is open, and stays silent"),
            Err(_) => None,
        }
    }
}

impl Message {
    pub fn status(&self) -> u16 {
        self.start_line.split(' ').nth(1).unwrap().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {} {}", self.start_line, self.text()))
    }

    /// A tenant's request, without the salt that each of them gets.
    pub fn unsalted_json(&self) -> Value {
        let mut body = self.json();
        body.as_object_mut().unwrap().shift_remove("cache_salt");
        body
    }

    /// The data of each event.
    pub fn events(&self) -> Vec<&str> {
        self.text().lines().filter_map(|line| line.strip_prefix("data: ")).collect()
    }

    #[track_caller]
    pub fn expect_error(&self, status: u16, code: &str) {
        assert_eq!((self.status(), self.json()["error"]["code"].as_str()), (status, Some(code)), "{}", self.text());
    }
}
