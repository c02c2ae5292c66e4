//! `configs/nginx.conf`, in a real nginx.

use std::net::{TcpListener, TcpStream};
use std::process::Child;

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

pub struct Nginx {
    process: Child,
    pub address: String,
    _folder: TempDir,
}

impl Nginx {
    pub fn start(gateways: &[Gateway; 2]) -> Self {
        let (folder, address) =
            (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string());
        let site = include_str!("../../configs/nginx.conf").replace("listen 80", &format!("listen {address}"));
        let site = site.replace("10.0.0.1:8080", &gateways[0].address).replace("10.0.0.2:8080", &gateways[1].address);
        let paths =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;")).concat();
        let whole = format!(
            "daemon off; master_process off; pid pid; error_log stderr; events {{}} http {{ access_log off; {paths}\n{site} }}"
        );
        std::fs::write(folder.path().join("nginx.conf"), whole).unwrap();
        let mut nginx = command("nginx");
        let process = nginx
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(folder.path())
            .spawn()
            .expect("nginx is not installed");
        eventually("nginx listens", || TcpStream::connect(&address).ok());
        Self { process, address, _folder: folder }
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn nginx_passes_tokens_hang_ups_and_large_bodies_and_survives_either_gateway() {
    for lost in [0, 1] {
        let mock = Mock::start();
        let mut gateways = [(); 2].map(|()| Gateway::start(&pool(&[&mock.url])));
        let nginx = Nginx::start(&gateways);
        let send = |body: &serde_json::Value| {
            let mut client = Connection::open(&nginx.address);
            client.send(post_bytes(CHAT, &bearer("key"), body));
            client
        };
        let mut client = send(&chat(json!({"stream": true, "user": "x".repeat(2 << 20)})));
        let mut exchange = mock.next().begin_stream();
        exchange.event(Exchange::token("first"));
        assert!(client.head().status() == 200 && client.chunk().unwrap().contains("first"));
        drop(client);
        exchange.connection.expect_close();

        gateways[lost].process.kill().and_then(|()| gateways[lost].process.wait()).unwrap();
        // The kernel closes an io_uring's sockets a moment after its process has gone.
        eventually("its port is closed", || TcpStream::connect(&gateways[lost].address).err());
        let mut client = send(&chat(json!({})));
        mock.next().answer();
        assert_eq!(client.reply().status(), 200);
    }
}
