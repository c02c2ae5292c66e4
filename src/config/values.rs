//! The kinds of value in a configuration file. Each checks itself as it is read, so that an error
//! can point at its line.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer, Visitor};
use url::Url;

/// Reads each of these types from a string or a number, through its `FromStr`.
macro_rules! deserialize_from_text {
    ($($type:ty: $expected:literal),* $(,)?) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                from_text(deserializer, $expected)
            }
        }
    )*};
}

deserialize_from_text! {
    TimeSpan: "a duration such as \"500ms\"",
    Retention: "a duration such as \"400d\"",
    Size: "a size such as \"64KiB\"",
    Address: "an address such as \"127.0.0.1:8080\"",
    Network: "a network such as \"10.0.0.0/8\"",
    ReplicaUrl: "a URL",
    LogLevel: "a log level",
}

pub(super) fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
    expected: &'static str,
) -> Result<T, D::Error> {
    struct TextVisitor<T>(&'static str, std::marker::PhantomData<T>);

    impl<T: FromStr<Err: Display>> Visitor<'_> for TextVisitor<T> {
        type Value = T;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.trim().parse().map_err(E::custom)
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(TextVisitor(expected, std::marker::PhantomData))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeSpan(pub Duration);

impl FromStr for TimeSpan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= Duration::from_secs(30 * 86_400) => Ok(Self(duration)),
            Ok(_) => Err(format!("`{text}` is longer than 30 days")),
            Err(_) => Err(format!("`{text}` is not a duration; give a unit, as in \"500ms\", \"30s\" or \"5m\"")),
        }
    }
}

/// How long records are kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retention(pub Duration);

impl FromStr for Retention {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration >= Duration::from_secs(86_400) => Ok(Self(duration)),
            // Whoever writes "13m" means months.
            Ok(_) => Err(format!("`{text}` is shorter than a day; write it as in \"400d\" or \"13months\"")),
            Err(_) => Err(format!("`{text}` is not a duration; give a unit, as in \"400d\" or \"13months\"")),
        }
    }
}

/// A [`TimeSpan`] that cannot be zero.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "TimeSpan")]
pub struct Timeout(pub Duration);

impl TryFrom<TimeSpan> for Timeout {
    type Error = &'static str;

    fn try_from(TimeSpan(duration): TimeSpan) -> Result<Self, Self::Error> {
        if duration < Duration::from_millis(1) { Err("this must be at least 1ms") } else { Ok(Self(duration)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub usize);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<bytesize::ByteSize>() {
            Ok(size) if (256..=1 << 40).contains(&size.as_u64()) => Ok(Self(size.as_u64() as usize)),
            Ok(_) => Err(format!("`{text}` is not between 256 bytes and 1 TiB")),
            Err(_) => Err(format!("`{text}` is not a size; write it as in 4096, \"64KiB\" or \"8MB\"")),
        }
    }
}

/// An address to listen on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Clients try IPv4 for `localhost` more surely than IPv6.
        let address = text.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        address.map(Self).ok_or_else(|| format!("`{text}` is not an address; write it as in \"127.0.0.1:8080\""))
    }
}

/// A network, or one address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Network(pub ipnet::IpNet);

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(network) = text.parse() {
            return Ok(Self(network));
        }
        match text.parse::<IpAddr>() {
            Ok(address) => Ok(Self(address.into())),
            Err(_) => Err(format!("`{text}` is not a network; write it as in \"10.0.0.0/8\" or \"10.0.0.7\"")),
        }
    }
}

/// A replica's base URL, which may be written without a scheme, or with a trailing slash or `/v1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaUrl(Url);

impl ReplicaUrl {
    /// Empty, or starting with a slash.
    pub fn base_path(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }

    pub fn is_https(&self) -> bool {
        self.0.scheme() == "https"
    }

    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_or_known_default().unwrap_or_default()
    }

    /// The same URL, with `ip` for its host.
    pub fn at(&self, ip: IpAddr) -> Self {
        let mut url = self.0.clone();
        url.set_ip_host(ip).expect("an http URL has a host");
        Self(url)
    }

    pub fn authority(&self) -> &str {
        self.0.authority()
    }
}

impl serde::Serialize for ReplicaUrl {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Display for ReplicaUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

impl FromStr for ReplicaUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let with_scheme = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let mut url = Url::parse(&with_scheme).map_err(|error| format!("`{text}` is not a URL: {error}"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err("a replica's URL takes no credentials or query".to_owned());
        }
        if url.fragment().is_some() {
            return Err("leave out `#RANK`: a replica's URL stands for all its engines".to_owned());
        }
        if !matches!(url.scheme(), "http" | "https") {
            return Err(format!("`{text}` must start with http:// or https://"));
        }
        let path = url.path().trim_end_matches('/');
        let base_path = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        url.set_path(&base_path);
        Ok(Self(url))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogLevel(pub tracing::level_filters::LevelFilter);

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("`{text}` is not one of off, error, warn, info or debug"))
    }
}

/// CPU numbers, as a list or as text such as "1-15".
#[derive(Clone, Debug, PartialEq)]
pub struct Cpus(pub Vec<usize>);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        host::cpus::parse(text).map(Self)
    }
}

impl<'de> Deserialize<'de> for Cpus {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = |value: toml::Value| match value {
            toml::Value::String(text) => text,
            other => other.to_string(),
        };
        let list = match toml::Value::deserialize(deserializer)? {
            toml::Value::Array(items) => items.into_iter().map(text).collect::<Vec<_>>().join(","),
            value => text(value),
        };
        list.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_it_was_meant() {
        for text in ["http://gpu:8000", "HTTP://GPU:8000/", "http://gpu:8000/v1", "http://gpu:8000/v1/", "gpu:8000"] {
            assert_eq!(text.parse::<ReplicaUrl>().unwrap().to_string(), "http://gpu:8000");
        }
        assert!("http://gpu:8000#1".parse::<ReplicaUrl>().unwrap_err().contains("leave out `#RANK`"));
        let behind_a_proxy: ReplicaUrl = "http://[::1]/llm/v1".parse().unwrap();
        assert_eq!((behind_a_proxy.authority(), behind_a_proxy.base_path()), ("[::1]", "/llm"));
        assert!(
            ["ftp://gpu", "http://user:key@gpu", "http://", ""].iter().all(|text| text.parse::<ReplicaUrl>().is_err())
        );
    }
}
