//! Finds a model's tokenizer files: in a folder, on the Hugging Face hub, or in the hub's cache.
//!
//! The cache is the one that `huggingface_hub` keeps, so a host that has run the model has the files
//! already. Every file appears by a rename, and `tokenizer.json` comes last, so other processes
//! never see half a file or half a tokenizer. Nothing that they use is ever changed.
//!
//! Written by hand because the hf-hub crate always brings its Xet client, and writes `refs`: see [`OWN_REFS`].

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, Response, StatusCode};
use shard::prompt::FILES;
use url::Url;

const TOKENIZER: &str = FILES[0];
/// `refs` says which snapshot an offline vLLM loads, and ours have no weights. So we keep our own.
const OWN_REFS: &str = "expediter-refs";
/// For the first answer, which tells whether the hub can be reached at all.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
/// The largest tokenizers in common use are about a quarter of this.
const MAX_FILE_BYTES: usize = 128 << 20;

/// The folder of the tokenizer that `source` names: a folder, or a hub id with an optional `@revision`.
pub async fn tokenizer_folder(source: &str) -> Result<PathBuf> {
    if Path::new(source).is_dir() {
        return Ok(source.into());
    }
    Hub::from_variables(|name| std::env::var(name).ok())?.fetch(source).await
}

/// A hub and its cache, as the `HF_*` variables describe them.
pub struct Hub {
    endpoint: Url,
    cache: PathBuf,
    token: Option<String>,
    is_offline: bool,
}

impl Hub {
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let user_home = variable("HOME").map(PathBuf::from);
        let path = |name: &str| {
            let value = variable(name)?;
            match (value.strip_prefix("~/"), &user_home) {
                (Some(rest), Some(home)) => Some(home.join(rest)),
                _ => Some(PathBuf::from(value)),
            }
        };
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache =
            path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home.as_ref()?.join("hub")));
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = variable("HF_TOKEN")
            .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| std::fs::read_to_string(token_file?).ok());
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.trim().to_ascii_lowercase());
        Ok(Self {
            endpoint: endpoint.context("HF_ENDPOINT is not an http or https URL")?,
            cache: cache.context("there is no place to keep tokenizers: set HF_HOME")?,
            token: token.filter(|token| !token.is_empty()),
            is_offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
        })
    }

    /// Brings a model's tokenizer up to date in the cache, and returns its folder there. If that
    /// fails, an earlier copy will do.
    pub async fn fetch(&self, source: &str) -> Result<PathBuf> {
        let model = HubModel::parse(source, &self.cache)?;
        let error = if self.is_offline {
            anyhow!("HF_HUB_OFFLINE is set, and it is not in {}", self.cache.display())
        } else {
            match tokio::time::timeout(DOWNLOAD_TIMEOUT, self.download(&model)).await {
                Ok(Ok(folder)) => return Ok(folder),
                Ok(Err(error)) => error,
                Err(_) => anyhow!("the download took more than {DOWNLOAD_TIMEOUT:?}"),
            }
        };
        let Some(folder) = model.cached() else {
            return Err(error.context(format!("cannot get the tokenizer of {source}")));
        };
        if !self.is_offline {
            tracing::warn!(model = source, cause = format!("{error:#}"), "using the cached tokenizer");
        }
        Ok(folder)
    }

    async fn download(&self, model: &HubModel<'_>) -> Result<PathBuf> {
        let commit = self.commit_of(model).await?;
        let client = client(Policy::limited(MAX_REDIRECTS))?;
        let snapshot = model.snapshot(&commit);
        for file in FILES.into_iter().rev() {
            let absence = model.folder.join(".no_exist").join(&commit).join(file);
            if snapshot.join(file).exists() || absence.exists() {
                continue;
            }
            let response = self.request(&client, Method::GET, model.id, &commit, file).await?;
            match response.status() {
                StatusCode::OK => store(snapshot.join(file), body_of(response, file).await?).await?,
                StatusCode::NOT_FOUND if file != TOKENIZER => {
                    // Every user of the cache trusts this mark for good, so a bare 404 does not earn it.
                    if header(&response, "x-error-code") == Some("EntryNotFound") {
                        store(absence, Vec::new()).await?;
                    }
                }
                _ => return Err(self.refusal(&response)),
            }
        }
        if model.revision != commit && model.cached().as_ref() != Some(&snapshot) {
            store(model.reference(OWN_REFS), commit.into()).await?;
        }
        Ok(snapshot)
    }

    /// The commit that a revision stands for, so that all the files come from the same one.
    async fn commit_of(&self, model: &HubModel<'_>) -> Result<String> {
        // The hub names the commit when it sends us to its file store. The store does not.
        let origin = self.endpoint.origin();
        let client = client(Policy::custom(move |attempt| {
            let is_within_hub = attempt.url().origin() == origin && attempt.previous().len() <= MAX_REDIRECTS;
            if is_within_hub { attempt.follow() } else { attempt.stop() }
        }))?;
        let request = self.request(&client, Method::HEAD, model.id, model.revision, TOKENIZER);
        let silent = |_| anyhow!("{} did not answer within {LOOKUP_TIMEOUT:?}", self.host());
        let response = tokio::time::timeout(LOOKUP_TIMEOUT, request).await.map_err(silent)??;
        if response.error_for_status_ref().is_err() {
            return Err(self.refusal(&response));
        }
        match header(&response, "x-repo-commit") {
            Some(commit) if is_commit(commit) => Ok(commit.to_owned()),
            _ => bail!("{} does not answer like a hub: it names no commit", self.host()),
        }
    }

    async fn request(&self, client: &Client, method: Method, id: &str, revision: &str, file: &str) -> Result<Response> {
        let endpoint = self.endpoint.as_str().trim_end_matches('/');
        let revision = revision.replace('/', "%2F");
        let mut request = client.request(method, format!("{endpoint}/{id}/resolve/{revision}/{file}"));
        if let Some(token) = &self.token {
            // reqwest drops this header when a redirect leaves the host.
            request = request.bearer_auth(token);
        }
        request
            .send()
            .await
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("cannot reach {}", self.host()))
    }

    fn refusal(&self, response: &Response) -> anyhow::Error {
        let host = self.host();
        let status = response.status();
        let advice = if self.token.is_some() { "check that your HF_TOKEN has access" } else { "set HF_TOKEN" };
        match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => anyhow!("the model is gated: accept its terms on {host}, and {advice}"),
            (Some("RevisionNotFound"), _) => anyhow!("the model has no such revision"),
            (Some("EntryNotFound"), _) => anyhow!("the model has no {TOKENIZER}"),
            // To a stranger, the hub does not tell a private model from none.
            (_, 401 | 403 | 404) => anyhow!("{host} has no such model ({status}); if it is private, {advice}"),
            _ => anyhow!("{host} answered {status}"),
        }
    }

    /// The endpoint without any password in it.
    fn host(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }
}

/// One revision of a model, and its place in the cache.
struct HubModel<'a> {
    id: &'a str,
    revision: &'a str,
    folder: PathBuf,
}

impl<'a> HubModel<'a> {
    fn parse(source: &'a str, cache: &Path) -> Result<Self> {
        ensure!(!Path::new(source).is_file(), "{source} is a file: name the folder that holds {TOKENIZER}");
        let (id, revision) = source.split_once('@').unwrap_or((source, "main"));
        let is_hub_id = id.split('/').count() <= 2 && id.split('/').all(is_plain_name);
        if !is_hub_id || !revision.split('/').all(is_plain_name) {
            bail!("there is no folder {source:?}, and that is not a hub id such as \"owner/model\"");
        }
        let is_in_local_folder = id.split_once('/').is_some_and(|(parent, _)| Path::new(parent).is_dir());
        if id == source && is_in_local_folder {
            bail!("there is no folder {source:?}; for the hub's model of that name, write \"{source}@main\"");
        }
        Ok(Self { id, revision, folder: cache.join(format!("models--{}", id.replace('/', "--"))) })
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The file in `refs` that holds the revision's commit.
    fn reference(&self, refs: &str) -> PathBuf {
        self.folder.join(refs).join(self.revision)
    }

    /// The copy that was last known to be the revision's, by us or by `huggingface_hub`.
    fn cached(&self) -> Option<PathBuf> {
        let mut references = ["refs", OWN_REFS].map(|refs| self.reference(refs));
        references.sort_by_key(|path| path.metadata().and_then(|file| file.modified()).ok());
        let commits = references.iter().rev().filter_map(|path| std::fs::read_to_string(path).ok());
        let mut snapshots = commits.chain([self.revision.into()]).map(|commit| self.snapshot(commit.trim()));
        snapshots.find(|snapshot| snapshot.join(TOKENIZER).is_file())
    }
}

/// A model's names become paths and URLs, so they may hold nothing that has a meaning in either.
fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(is_plain)
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn client(redirects: Policy) -> Result<Client> {
    crate::process::tls::choose_provider();
    let builder = Client::builder().user_agent(concat!("expediter/", env!("CARGO_PKG_VERSION")));
    builder.redirect(redirects).read_timeout(STALL_TIMEOUT).build().context("cannot set up HTTPS")
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

async fn body_of(mut response: Response, file: &str) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.with_context(|| format!("the download of {file} broke off"))? {
        ensure!(body.len() + chunk.len() <= MAX_FILE_BYTES, "{file} is larger than {} MiB", MAX_FILE_BYTES >> 20);
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Writes a file so that it appears whole or not at all, even across a crash.
async fn store(path: PathBuf, contents: Vec<u8>) -> Result<()> {
    let failure = format!("cannot write {}", path.display());
    tokio::task::spawn_blocking(move || write_by_rename(&path, &contents)).await?.context(failure)
}

fn write_by_rename(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    // Left to the umask, as any other file is: several users may share one cache.
    let mut file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}
