//! An OpenAI-compatible server: where it is, how to reach it and what it serves.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls_platform_verifier::ConfigVerifierExt;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Host, Position, Url};

use super::failure;

const SETUP_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: usize = 8 << 20;
const MAX_READ_BUFFER_BYTES: usize = 64 << 10;

pub(super) type Sender = http1::SendRequest<Full<Bytes>>;

/// An API key, ready to send. It never shows in debug output.
#[derive(Clone, Debug)]
pub struct ApiKey(HeaderValue);

impl ApiKey {
    pub fn new(key: &str) -> anyhow::Result<Self> {
        let mut header = HeaderValue::try_from(format!("Bearer {}", key.trim()))
            .map_err(|_| anyhow!("an API key has a character that no HTTP header can hold"))?;
        header.set_sensitive(true);
        Ok(Self(header))
    }
}

/// An entry of `/v1/models`. An adapter has its base model as its parent.
#[derive(Debug, Deserialize)]
pub struct Model {
    pub id: String,
    pub parent: Option<String>,
}

#[derive(Clone)]
pub struct Target {
    /// Without the query, which may hold a secret.
    pub(super) url: String,
    address: SocketAddr,
    host: HeaderValue,
    chat: Uri,
    models: String,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Target {
    /// Resolves `url` to the first of its addresses that accepts a connection. Blocks meanwhile.
    pub fn find(url: &str) -> anyhow::Result<Self> {
        let api = api_root(url)?;
        let mut reached = Err(io::ErrorKind::NotFound.into());
        for address in api.socket_addrs(|| None).with_context(|| format!("cannot resolve {url}"))? {
            reached =
                reached.or_else(|_| std::net::TcpStream::connect_timeout(&address, SETUP_TIMEOUT).map(|_| address));
        }
        let route = |name| format!("{}/{name}{}", api.path(), &api[Position::AfterPath..Position::AfterQuery]);
        Ok(Self {
            url: api[..Position::AfterPath].to_owned(),
            address: reached.with_context(|| format!("cannot connect to {url}"))?,
            host: api[Position::BeforeHost..Position::AfterPort].parse()?,
            chat: route("chat/completions").parse()?,
            models: route("models"),
            tls: (api.scheme() == "https").then(|| tls_client(&api)).transpose()?,
        })
    }

    /// Asks what the server serves. Blocks, as [`get`](Self::get) does.
    pub fn models(&self, key: Option<&ApiKey>) -> anyhow::Result<Vec<Model>> {
        #[derive(Deserialize)]
        struct List {
            data: Vec<Model>,
        }
        let list: List =
            serde_json::from_slice(&self.get(&self.models, key)?).context("the reply is not a list of models")?;
        Ok(list.data)
    }

    /// The page at `path`, if its status is a success. Blocks, so it is not for asynchronous callers.
    pub fn get(&self, path: &str, key: Option<&ApiKey>) -> anyhow::Result<Bytes> {
        let ask = async {
            let request = self.request(Method::GET, path.parse()?, key, Bytes::new());
            let (head, body) = self.connect().await?.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_PAGE_BYTES).collect().await.map_err(|e| anyhow!(e))?.to_bytes();
            ensure!(head.status.is_success(), "HTTP {}: {}", head.status.as_u16(), failure::message_in(&body));
            Ok(body)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let page = runtime.block_on(async { tokio::time::timeout(SETUP_TIMEOUT, ask).await.context("no reply")? });
        page.with_context(|| format!("GET {path} failed"))
    }

    pub(super) fn chat_request(&self, key: Option<&ApiKey>, body: Bytes) -> Request<Full<Bytes>> {
        let mut request = self.request(Method::POST, self.chat.clone(), key, body);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request
    }

    /// Opens a connection, which closes when its sender and any reply in progress are dropped.
    pub(super) async fn connect(&self) -> io::Result<Sender> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some((connector, name)) => speak_http(connector.connect(name.clone(), stream).await?).await,
            None => speak_http(stream).await,
        }
    }

    fn request(&self, method: Method, route: Uri, key: Option<&ApiKey>, body: Bytes) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = method;
        *request.uri_mut() = route;
        request.headers_mut().insert(HOST, self.host.clone());
        request.headers_mut().extend(key.map(|key| (AUTHORIZATION, key.0.clone())));
        request
    }
}

async fn speak_http(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Sender> {
    let handshake = http1::Builder::new().max_buf_size(MAX_READ_BUFFER_BYTES).handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    // Its errors also reach the request that they break.
    tokio::spawn(connection);
    Ok(sender)
}

fn tls_client(url: &Url) -> anyhow::Result<(TlsConnector, ServerName<'static>)> {
    let config = rustls::ClientConfig::with_platform_verifier().context("cannot read the system's certificates")?;
    let name = match url.host().context("the URL has no host")? {
        Host::Domain(name) => name.to_owned().try_into()?,
        Host::Ipv4(address) => address.into(),
        Host::Ipv6(address) => address.into(),
    };
    Ok((Arc::new(config).into(), name))
}

/// The URL that routes hang from, given a server's URL in any of the ways that people write it.
fn api_root(typed: &str) -> anyhow::Result<Url> {
    let typed = typed.trim();
    let scheme = if typed.contains("://") { "" } else { "http://" };
    let mut url = Url::parse(&format!("{scheme}{typed}")).with_context(|| format!("{typed:?} is not a URL"))?;
    if !url.username().is_empty() || url.password().is_some() {
        bail!("the URL has a user name or a password; give a key with --api-key instead");
    }
    ensure!(matches!(url.scheme(), "http" | "https"), "{typed:?} is neither an http nor an https URL");
    let path = url.path().trim_end_matches('/');
    let root = match path.strip_suffix("/chat/completions") {
        Some(root) if !root.is_empty() => root.to_owned(),
        _ => format!("{}/v1", path.trim_end_matches("/chat/completions").trim_end_matches("/v1")),
    };
    url.set_path(&root);
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_be_written_in_any_usual_way() {
        for typed in ["http://h:1", "http://h:1/", "http://h:1/v1", " http://h:1/v1/", "h:1", "h:1/v1/chat/completions"]
        {
            assert_eq!(api_root(typed).unwrap().as_str(), "http://h:1/v1", "{typed}");
        }
        assert_eq!(api_root("https://[::1]/team/?v=2").unwrap().as_str(), "https://[::1]/team/v1?v=2");
        assert_eq!(api_root("https://h/v2/chat/completions").unwrap().as_str(), "https://h/v2");
    }

    #[test]
    fn bad_urls_name_their_fault_and_keep_their_secrets() {
        for (typed, fault) in [("", "not a URL"), ("ftp://h", "neither"), ("http://me:secret@h", "--api-key")] {
            let error = api_root(typed).unwrap_err().to_string();
            assert!(error.contains(fault) && !error.contains("secret"), "{error}");
        }
        assert!(!format!("{:?}", ApiKey::new("secret").unwrap()).contains("secret"));
    }
}
