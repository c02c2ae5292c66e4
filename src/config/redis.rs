//! Where Redis is and how to log in: a URL, or a table. No error or printed form holds a password.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use redis::{ClientTlsConfig, ConnectionAddr, ConnectionInfo, RedisConnectionInfo, TlsCertificates};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::config::{Secret, read_text};

#[derive(Clone, Debug, PartialEq)]
pub struct RedisConfig {
    pub(crate) topology: Topology,
    /// Never empty.
    pub(crate) urls: Vec<Url>,
    keys: Box<RedisKeys>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Topology {
    Server,
    Sentinel { primary: String },
    Cluster,
}

/// The table as it is written.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RedisKeys {
    url: Urls,
    sentinels: Urls,
    primary: Option<String>,
    cluster: Urls,
    database: Option<u16>,
    username: Option<String>,
    password_env: Option<String>,
    password_file: Option<PathBuf>,
    sentinel_username: Option<String>,
    sentinel_password_env: Option<String>,
    sentinel_password_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
}

impl RedisConfig {
    fn new(keys: RedisKeys) -> Result<Self> {
        let (topology, urls) = match (&keys.url.0[..], &keys.sentinels.0[..], &keys.cluster.0[..], &keys.primary) {
            (url @ [_], [], [], None) => (Topology::Server, url),
            ([], urls @ [_, ..], [], Some(primary)) => (Topology::Sentinel { primary: primary.clone() }, urls),
            ([], [], urls @ [_, ..], None) => (Topology::Cluster, urls),
            _ => bail!("Redis needs one `url`, or `sentinels` with `primary`, or `cluster`"),
        };
        let config = Self { topology, urls: urls.to_vec(), keys: Box::new(keys) };
        let keys = &config.keys;
        let tls = config.uses_tls();
        ensure!(config.urls.iter().all(|url| url.uses_tls() == tls), "either all URLs are rediss:// or none is");
        ensure!(keys.cert_file.is_some() == keys.key_file.is_some(), "`cert_file` and `key_file` go together");
        ensure!(tls || (keys.ca_file.is_none() && keys.cert_file.is_none()), "certificates need a rediss:// URL");
        Ok(config)
    }

    /// Makes relative paths start at `folder`.
    pub fn anchor_paths(&mut self, folder: &Path) {
        let RedisKeys { password_file, sentinel_password_file, ca_file, cert_file, key_file, .. } = &mut *self.keys;
        for path in [password_file, sentinel_password_file, ca_file, cert_file, key_file].into_iter().flatten() {
            *path = super::files::locate(folder, &path);
        }
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.urls[0].uses_tls()
    }

    /// For the servers that hold the data. The table's keys win over the first URL.
    pub(crate) fn login(&self) -> Result<RedisConnectionInfo> {
        let from_url = match self.topology {
            Topology::Sentinel { .. } => RedisConnectionInfo::default(),
            Topology::Server | Topology::Cluster => self.urls[0].0.redis_settings().clone(),
        };
        let RedisKeys { database, username, password_env, password_file, .. } = &*self.keys;
        let database = database.map_or(from_url.db(), i64::from);
        log_in(from_url.set_db(database), username, "password", password_env, password_file)
    }

    pub(crate) fn sentinel_login(&self) -> Result<RedisConnectionInfo> {
        let from_url = self.urls[0].0.redis_settings().clone();
        let RedisKeys { sentinel_username, sentinel_password_env, sentinel_password_file, .. } = &*self.keys;
        log_in(from_url, sentinel_username, "sentinel_password", sentinel_password_env, sentinel_password_file)
    }

    /// `None` leaves trust to the system's store.
    pub(crate) fn certificates(&self) -> Result<Option<TlsCertificates>> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_pem).transpose();
        let client_tls = match (read(&self.keys.cert_file)?, read(&self.keys.key_file)?) {
            (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
            _ => None,
        };
        let root_cert = read(&self.keys.ca_file)?;
        if client_tls.is_none() && root_cert.is_none() {
            return Ok(None);
        }
        Ok(Some(TlsCertificates { client_tls, root_cert }))
    }
}

/// `key` is how the names of the `variable` and the `file` begin in the table.
fn log_in(
    mut login: RedisConnectionInfo,
    username: &Option<String>,
    key: &str,
    variable: &Option<String>,
    file: &Option<PathBuf>,
) -> Result<RedisConnectionInfo> {
    if let Some(username) = username {
        login = login.set_username(username);
    }
    if let Some(password) = Secret::read(key, variable.as_deref(), file.as_deref(), Path::new(""))? {
        login = login.set_password(password.expose());
    }
    Ok(login)
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let text = read_text(path)?;
    ensure!(text.contains("-----BEGIN "), "{} is not a PEM file", path.display());
    Ok(text.into_bytes())
}

impl fmt::Display for RedisConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let addresses = self.urls.iter().map(|url| url.0.addr().to_string()).collect::<Vec<_>>().join(", ");
        match &self.topology {
            Topology::Server => write!(formatter, "Redis at {addresses}"),
            Topology::Sentinel { primary } => write!(formatter, "Redis `{primary}` through Sentinel at {addresses}"),
            Topology::Cluster => write!(formatter, "Redis Cluster at {addresses}"),
        }
    }
}

impl<'de> Deserialize<'de> for RedisConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct RedisVisitor;

        impl<'de> Visitor<'de> for RedisVisitor {
            type Value = RedisConfig;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a URL such as \"redis://127.0.0.1:6379\", or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<RedisConfig, E> {
                RedisConfig::new(RedisKeys { url: OneOrMore.visit_str(text)?, ..RedisKeys::default() })
                    .map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<RedisConfig, A::Error> {
                let keys = RedisKeys::deserialize(de::value::MapAccessDeserializer::new(table))?;
                RedisConfig::new(keys).map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_any(RedisVisitor)
    }
}

/// A Redis URL, which may be written without a scheme. Its `Debug` form hides the password.
#[derive(Clone, Debug)]
pub(crate) struct Url(pub ConnectionInfo);

impl Url {
    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        // A fragment would turn off the check of certificates, and is more likely part of a password.
        let advice = "write a Redis URL as in \"redis://HOST:6379\", with special characters percent-encoded";
        ensure!(!text.contains('#'), advice);
        let with_scheme = if text.contains("://") { text.to_owned() } else { format!("redis://{text}") };
        with_scheme.parse().ok().map(Self).context(advice)
    }

    fn uses_tls(&self) -> bool {
        matches!(self.0.addr(), ConnectionAddr::TcpTls { .. })
    }
}

impl PartialEq for Url {
    fn eq(&self, other: &Self) -> bool {
        let ours = self.0.redis_settings();
        let theirs = other.0.redis_settings();
        self.0.addr() == other.0.addr()
            && ours.db() == theirs.db()
            && ours.username() == theirs.username()
            && ours.password() == theirs.password()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Urls(Vec<Url>);

/// Takes a lone URL for a list of one. serde's own complaint would quote it, password and all.
struct OneOrMore;

impl<'de> Visitor<'de> for OneOrMore {
    type Value = Urls;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a Redis URL, or a list of them")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Urls, E> {
        Ok(Urls(vec![Url::parse(text).map_err(E::custom)?]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Urls, A::Error> {
        let texts = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(list))?;
        let urls: Result<_> = texts.iter().map(|text| Url::parse(text)).collect();
        urls.map(Urls).map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Urls {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrMore)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn parse(value: &str) -> Result<RedisConfig, String> {
        let table = toml::from_str::<HashMap<String, RedisConfig>>(&format!("redis = {value}"));
        Ok(table.map_err(|error| error.message().to_owned())?.remove("redis").unwrap())
    }

    #[test]
    fn a_password_in_a_url_is_used_and_never_printed() {
        let config = parse("'redis://gateway:hunter%402@cache:7000/3'").unwrap();
        let login = config.login().unwrap();
        assert_eq!((login.username(), login.password(), login.db()), (Some("gateway"), Some("hunter@2"), 3));
        assert_eq!(config.to_string(), "Redis at cache:7000");
        assert!(!format!("{config:?}").contains("hunter"));
    }

    #[test]
    fn a_mistake_is_named_without_the_password() {
        for (value, expected) in [
            ("'http://:hunter2@cache'", "write a Redis URL"),
            ("'rediss://:hunter2@cache#insecure'", "write a Redis URL"),
            ("{ sentinels = 'redis://:hunter2@cache' }", "`sentinels` with `primary`"),
            ("{ url = 'a', cluster = ['b'] }", "one `url`"),
            ("{ cluster = [] }", "one `url`"),
            ("{ cluster = ['rediss://a', 'b'] }", "all URLs"),
            ("{ url = 'a', ca_file = 'ca.pem' }", "need a rediss://"),
            ("{ url = 'rediss://a', cert_file = 'a.pem' }", "go together"),
            ("{ url = 'a', password = 'hunter2' }", "unknown field `password`"),
        ] {
            let error = parse(value).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{value}: {error}");
        }
    }

    #[test]
    fn a_password_file_is_read_as_an_editor_saved_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut config = parse("{ url = 'redis://:old@cache', password_file = 'password' }").unwrap();
        config.anchor_paths(folder.path());
        assert!(format!("{:#}", config.check().unwrap_err()).starts_with("password_file: cannot read"));
        std::fs::write(folder.path().join("password"), "\u{feff}new one\r\n\r\n").unwrap();
        assert_eq!(config.login().unwrap().password(), Some("new one"));
    }
}
