//! TLS, the admin port's guard, and the limits on what clients can hold.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::fleet::DEAD;
use crate::support::*;

/// Writes a new self-signed certificate, and gives the `[server.tls]` table for it.
pub fn certify(folder: &Path) -> String {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(folder.join("cert.pem"), made.cert.pem()).unwrap();
    std::fs::write(folder.join("key.pem"), made.signing_key.serialize_pem()).unwrap();
    format!("[server.tls]\ncert_file = '{0}/cert.pem'\nkey_file = '{0}/key.pem'\n", folder.display())
}

/// Sends `request` over TLS, trusting only the folder's certificate, and reads until the close.
fn over_tls(address: &str, folder: &Path, request: &str) -> std::io::Result<String> {
    let config = expediter::process::tls::toward_replicas(Some(&folder.join("cert.pem"))).unwrap();
    let session = rustls::ClientConnection::new(config, "127.0.0.1".try_into().unwrap()).unwrap();
    let mut stream = rustls::StreamOwned::new(session, Connection::open(address).0.into_inner());
    stream.write_all(request.as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).map(|_| reply)
}

#[test]
fn clients_are_served_over_tls_and_a_reload_changes_the_certificate() {
    on_both_drivers(|shards| {
        let (folder, fleet) =
            (tempfile::tempdir().unwrap(), simulate(|settings| settings.fixed_pace = Some(Duration::from_millis(1))));
        let gateway = Gateway::start(&format!("{}{shards}{}", certify(folder.path()), pool(&fleet.urls())));
        let body = chat(json!({"stream": true, "max_tokens": 20, "padding": "x".repeat(300_000)}));
        let pipelined = post_bytes(CHAT, "", &body) + &post_bytes(CHAT, "Connection: close\r\n", &body);
        assert_eq!(over_tls(&gateway.address, folder.path(), &pipelined).unwrap().matches("data: [DONE]").count(), 2);
        assert!(gateway.connect().send(&pipelined[..200]).try_head().is_none());

        certify(folder.path());
        assert!(over_tls(&gateway.address, folder.path(), &pipelined).is_err());
        assert!(gateway.order(&["reload"]).0);
        assert!(over_tls(&gateway.address, folder.path(), &pipelined).is_ok());
        gateway.await_idle();
    });
}

/// Puts TLS in front of a plain replica, and gives the new URL.
pub fn behind_tls(plain_url: &str, folder: &Path) -> String {
    let files = expediter::config::TlsConfig { cert_file: folder.join("cert.pem"), key_file: folder.join("key.pem") };
    let acceptor = tokio_rustls::TlsAcceptor::from(expediter::process::tls::toward_clients(&files).unwrap());
    let (listener, plain) = (TcpListener::bind("127.0.0.1:0").unwrap(), plain_url["http://".len()..].to_owned());
    let url = format!("https://{}", listener.local_addr().unwrap());
    let relay = move |stream: TcpStream| {
        let (acceptor, plain) = (acceptor.clone(), plain.clone());
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                stream.set_nonblocking(true)?;
                let mut outer = acceptor.accept(tokio::net::TcpStream::from_std(stream)?).await?;
                tokio::io::copy_bidirectional(&mut outer, &mut tokio::net::TcpStream::connect(plain).await?).await
            })
        });
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            relay(stream);
        }
    });
    url
}

#[test]
fn replicas_are_reached_over_tls_only_if_their_authority_is_trusted() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::start());
    certify(folder.path());
    let replicas = pool(&[behind_tls(&mock.url, folder.path())]);
    on_both_drivers(|shards| {
        let gateway = Gateway::start(&format!("{shards}{replicas}ca_file = '{}/cert.pem'", folder.path().display()));
        let mut client = gateway.send(CHAT, &chat(json!({"stream": true})));
        let (mut exchange, token) = (mock.next().begin_stream(), Exchange::token(&"x".repeat(100_000)));
        exchange.event(&token);
        client.head();
        assert!(client.chunk().unwrap().contains(&token));
        drop(client);
        exchange.connection.expect_close();
    });
    Gateway::start(&replicas).await_log("invalid peer certificate");
}

#[test]
fn a_web_page_can_neither_change_nor_read_through_the_admin_port() {
    let gateway = Gateway::start(&pool(&[DEAD]));
    let status = |line: &str, headers: &str| {
        Connection::open(&gateway.admin).send(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n")).reply().status()
    };
    assert_eq!(status("POST /reload", "Host: localhost"), 403);
    assert_eq!(status("POST /reload", "Host: localhost\r\nx-expediter-order: 1\r\nOrigin: http://page.test"), 403);
    assert_eq!(status("POST /reload", "Host: page.test\r\nx-expediter-order: 1"), 403);
    assert_eq!(status("GET /status", "Host: page.test"), 403);
    assert_eq!(status("GET /reload", "Host: localhost"), 405);
    assert_eq!(status("POST /reload", "Host: localhost\r\nx-expediter-order: 1"), 200);
}

#[test]
fn with_a_token_only_the_probes_are_open() {
    const TOKEN: &str = "sixteen-or-more-characters";
    let gateway =
        Gateway::start_with(&format!("admin_token_env = 'TOKEN'\n{}", pool(&[DEAD])), expediter().env("TOKEN", TOKEN));
    assert_eq!(["/status", "/metrics", "/healthz"].map(|path| gateway.admin_page(path).status()), [401, 401, 200]);
    assert!(!gateway.order(&["reload", "--token", "wrong"]).0 && gateway.order(&["reload", "--token", TOKEN]).0);
}

#[test]
fn idle_connections_to_the_admin_port_make_way_for_new_ones() {
    let gateway = Gateway::start(&pool(&[DEAD]));
    let mut idle = Vec::from_iter((0..100).map(|_| Connection::open(&gateway.admin)));
    assert_eq!(gateway.admin_page("/healthz").status(), 200);
    for connection in &mut idle[..36] {
        connection.expect_close();
    }
}

#[test]
fn deep_json_is_refused_and_a_million_tokens_with_images_pass() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    gateway.post(CHAT, &format!(r#"{{"a":{}}}"#, "[".repeat(100_000))).expect_error(400, "json_too_deep");
    let image =
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(4 << 20))}});
    let content = json!([{"type": "text", "text": " word".repeat(1_000_000)}, image, image, image]);
    let mut client = gateway.send(CHAT, &chat(json!({"messages": [{"role": "user", "content": content}]})));
    mock.next().answer();
    assert_eq!(client.reply().status(), 200);
}

#[test]
fn one_tenant_cannot_fill_the_buffers() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!(
        "{}{}{}[limits]\nmax_buffered = '100KB'",
        pool(&[&mock.url]),
        tenant("greedy", ""),
        tenant("other", "")
    ));
    let request = chat(json!({"padding": "x".repeat(55_000)}));
    let (holder, _exchange) = (gateway.send_as("greedy", CHAT, &request), mock.next());
    gateway.send_as("greedy", CHAT, &request).reply().expect_error(503, "buffers_full");
    let mut other = gateway.send_as("other", CHAT, &request);
    mock.next().answer();
    assert_eq!(other.reply().status(), 200);
    drop(holder);
    gateway.await_status("/buffered_bytes", 0);
}

#[test]
fn out_of_descriptors_the_gateway_sheds_and_recovers() {
    on_both_drivers(|shards| {
        let mock = Mock::start();
        let mut command = command("sh");
        command.args(["-c", r#"ulimit -n 200 && exec "$0" "$@""#, env!("CARGO_BIN_EXE_expediter")]);
        let gateway = Gateway::start_with(&format!("{shards}{}", pool(&[&mock.url])), &mut command);
        let mut flood = Vec::new();
        let mut replies = (0..200).map(|_| {
            flood.push(gateway.connect());
            flood.last_mut().unwrap().send("GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n").reply()
        });
        replies.find(|reply| reply.status() != 200).unwrap().expect_error(503, "too_many_connections");
        flood.extend((0..150).map(|_| gateway.connect()));
        assert_eq!(gateway.metric("replica_up"), 1.0);
        drop(flood);
        gateway.await_idle();
        let mut client = gateway.send(CHAT, &chat(json!({})));
        mock.next().answer();
        assert_eq!(client.reply().status(), 200);
    });
}
