//! Who a request is really from, where proxies stand in front.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use ppp::{HeaderResult, PartialResult, v1, v2};

use super::http::Malformed;

/// The longest header of version 1, which is a line of text.
const MAX_TEXT_HEADER_BYTES: usize = 107;

#[derive(Clone, Default)]
pub struct Proxies {
    pub trusted: Vec<IpNet>,
    /// Whether their connections start with a PROXY header.
    pub send_header: bool,
}

impl Proxies {
    pub fn trust(&self, address: IpAddr) -> bool {
        self.trusted.iter().any(|network| network.contains(&address))
    }

    /// Each proxy appends its own peer to `X-Forwarded-For`. So the list is read from its end, and only
    /// as far as trusted proxies wrote it: whatever comes before is the client's own claim.
    pub fn client(&self, peer: IpAddr, forwarded_for: &[u8]) -> IpAddr {
        let mut client = peer;
        for member in forwarded_for.rsplit(|byte| *byte == b',') {
            if !self.trust(client) {
                break;
            }
            let Some(earlier) = read_address(member) else { break };
            client = earlier.to_canonical();
        }
        client
    }
}

/// A member of `X-Forwarded-For`, with or without a port.
fn read_address(member: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(member.trim_ascii()).ok()?;
    match text.parse() {
        Ok(address) => Some(address),
        Err(_) => Some(text.parse::<SocketAddr>().ok()?.ip()),
    }
}

#[derive(Debug, PartialEq)]
pub struct ProxyHeader {
    /// A proxy's own health check names none.
    pub source: Option<IpAddr>,
    pub length: usize,
}

/// The PROXY header of either version at the start of `bytes`, or `None` if more is needed.
pub fn read_header(bytes: &[u8]) -> Result<Option<ProxyHeader>, Malformed> {
    // The library takes a text header that is cut short for a wrong one.
    if bytes.len() <= MAX_TEXT_HEADER_BYTES && !bytes.contains(&b'\n') {
        return Ok(None);
    }
    match HeaderResult::parse(bytes) {
        HeaderResult::V1(Ok(text)) => Ok(Some(ProxyHeader { source: text_source(&text), length: text.header.len() })),
        HeaderResult::V2(Ok(binary)) => {
            Ok(Some(ProxyHeader { source: binary_source(&binary), length: binary.header.len() }))
        }
        HeaderResult::V2(partial) if partial.is_incomplete() => Ok(None),
        _ => Err(Malformed("a trusted proxy sent no PROXY header")),
    }
}

fn text_source(header: &v1::Header) -> Option<IpAddr> {
    match header.addresses {
        v1::Addresses::Tcp4(pair) => Some(pair.source_address.into()),
        v1::Addresses::Tcp6(pair) => Some(pair.source_address.to_canonical()),
        v1::Addresses::Unknown => None,
    }
}

fn binary_source(header: &v2::Header) -> Option<IpAddr> {
    match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(pair)) => Some(pair.source_address.into()),
        (v2::Command::Proxy, v2::Addresses::IPv6(pair)) => Some(pair.source_address.to_canonical()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_trusted_proxies_wrote_is_believed() {
        let proxies = Proxies { trusted: vec!["10.0.0.0/8".parse().unwrap()], send_header: false };
        for (peer, list, client) in [
            ("192.0.2.1", "10.0.0.9", "192.0.2.1"),
            ("10.0.0.1", "198.51.100.7, 192.0.2.1 ,10.0.0.2", "192.0.2.1"),
            ("10.0.0.1", "[2001:db8::1]:443", "2001:db8::1"),
            ("10.0.0.1", "192.0.2.1, ::ffff:10.0.0.2", "192.0.2.1"),
            ("10.0.0.1", "192.0.2.1, unknown", "10.0.0.1"),
            ("10.0.0.1", "", "10.0.0.1"),
        ] {
            assert_eq!(proxies.client(peer.parse().unwrap(), list.as_bytes()).to_string(), client);
        }
    }

    #[test]
    fn a_header_may_arrive_in_any_pieces() {
        let binary = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\x0a\0\0\x01\x01\x01\0\x50";
        for header in [&b"PROXY TCP4 192.0.2.1 10.0.0.1 257 80\r\n"[..], binary] {
            for cut in 0..header.len() {
                assert_eq!(read_header(&header[..cut]), Ok(None), "{cut}");
            }
            let with_more = [header, b"\x16\x03\xff"].concat();
            let expected = ProxyHeader { source: "192.0.2.1".parse().ok(), length: header.len() };
            assert_eq!(read_header(&with_more), Ok(Some(expected)));
        }
        assert!(read_header(b"GET / HTTP/1.1\r\n").is_err());
    }
}
