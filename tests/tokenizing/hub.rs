//! Downloads from a mock hub on loopback.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use expediter::fleet::hub::{Hub, tokenizer_folder};
use futures_util::{future, stream};
use tempfile::TempDir;
use tokio::net::TcpListener;

const OLD: &str = "1111111111111111111111111111111111111111";
const NEW: &str = "2222222222222222222222222222222222222222";

struct State {
    main: &'static str,
    is_down: bool,
    requests: usize,
}

/// A hub, its file store at another address, and an empty `HF_HOME`.
struct Mock {
    endpoint: String,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Mock {
    async fn start() -> Self {
        let store = serve(Router::new().fallback(async |uri: Uri, headers: HeaderMap| {
            assert!(!headers.contains_key("authorization"), "the token left the hub");
            uri.path().to_owned()
        }));
        let store = store.await;
        let state = Arc::new(Mutex::new(State { main: OLD, is_down: false, requests: 0 }));
        let shared = state.clone();
        let hub = move |uri: Uri, headers: HeaderMap| {
            future::ready(answer(&mut shared.lock().unwrap(), &store, uri.path(), &headers))
        };
        Self { endpoint: serve(Router::new().fallback(hub)).await, home: TempDir::new().unwrap(), state }
    }

    async fn fetch(&self, source: &str, variables: &[(&str, &str)]) -> Result<PathBuf, String> {
        let defaults = [("HF_ENDPOINT", &*self.endpoint), ("HF_HOME", self.home.path().to_str().unwrap())];
        let lookup = |name: &str| Some(variables.iter().chain(&defaults).find(|pair| pair.0 == name)?.1.to_owned());
        Hub::from_variables(lookup).unwrap().fetch(source).await.map_err(|error| format!("{error:#}"))
    }

    fn take_requests(&self) -> usize {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

async fn serve(router: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

fn answer(state: &mut State, store: &str, path: &str, headers: &HeaderMap) -> Response {
    state.requests += 1;
    let refuse = |status: StatusCode, code| (status, [("x-error-code", code)]).into_response();
    let [_, _owner, model, _resolve, revision, file] = path.splitn(6, '/').collect::<Vec<_>>()[..] else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    let commit = match revision {
        "main" => state.main,
        "refs%2Fpr%2F1" | NEW => NEW,
        OLD => OLD,
        _ => return refuse(StatusCode::NOT_FOUND, "RevisionNotFound"),
    };
    let has_token = headers.get("authorization").is_some_and(|value| value == "Bearer secret");
    let found = |body: Response| ([("x-repo-commit", commit)], body).into_response();
    let megabytes = || stream::repeat(Ok::<_, String>(Bytes::from(vec![0; 1 << 20])));
    match (model, file) {
        _ if state.is_down => StatusCode::BAD_GATEWAY.into_response(),
        ("unknown", _) => refuse(StatusCode::UNAUTHORIZED, "RepoNotFound"),
        ("gated", _) if !has_token => refuse(StatusCode::UNAUTHORIZED, "GatedRepo"),
        ("renamed", _) => Redirect::temporary(&path.replace("renamed", "open")).into_response(),
        ("weights-only", _) => refuse(StatusCode::NOT_FOUND, "EntryNotFound"),
        ("bad-commit", _) => [("x-repo-commit", "../elsewhere")].into_response(),
        ("endless", "config.json") => Body::from_stream(megabytes()).into_response(),
        (_, "tokenizer.json") => found(Redirect::temporary(&format!("{store}/{commit}")).into_response()),
        (_, "config.json") => found("{}".into_response()),
        _ => refuse(StatusCode::NOT_FOUND, "EntryNotFound"),
    }
}

/// The mock's `tokenizer.json` holds its commit.
fn commit_in(folder: &Path) -> String {
    std::fs::read_to_string(folder.join("tokenizer.json")).unwrap().replace('/', "")
}

#[tokio::test]
async fn files_go_to_the_standard_cache_and_are_fetched_once_per_commit() {
    let mock = Mock::start().await;
    let folder = mock.fetch("acme/open", &[]).await.unwrap();
    let model = mock.home.path().join("hub/models--acme--open");
    assert_eq!(folder, model.join("snapshots").join(OLD));
    assert!(!model.join("refs").exists());
    assert_eq!((commit_in(&folder), folder.read_dir().unwrap().count()), (OLD.into(), 2));

    mock.take_requests();
    assert_eq!(mock.fetch("acme/open", &[]).await, Ok(folder));
    assert_eq!(mock.take_requests(), 1);

    mock.state.lock().unwrap().main = NEW;
    assert_eq!(commit_in(&mock.fetch("acme/open", &[]).await.unwrap()), NEW);
}

#[tokio::test]
async fn the_snapshot_that_an_offline_engine_loads_stays_its_own() {
    let (mock, cache) = (Mock::start().await, TempDir::new().unwrap());
    let (old_name, refs) =
        (("HUGGINGFACE_HUB_CACHE", cache.path().to_str().unwrap()), cache.path().join("models--acme--open/refs"));
    std::fs::create_dir_all(&refs).unwrap();
    std::fs::write(refs.join("main"), OLD).unwrap();
    mock.state.lock().unwrap().main = NEW;
    for offline in ["0", "1"] {
        let folder = mock.fetch("acme/open", &[old_name, ("HF_HUB_OFFLINE", offline)]).await.unwrap();
        assert!(folder.starts_with(&cache) && commit_in(&folder) == NEW);
    }
    assert_eq!(std::fs::read_to_string(refs.join("main")).unwrap(), OLD);
}

#[tokio::test]
async fn revisions_renames_and_another_cache_are_followed() {
    let (mock, cache) = (Mock::start().await, TempDir::new().unwrap());
    for (source, commit) in [("acme/open@refs/pr/1", NEW), (&format!("acme/open@{NEW}"), NEW), ("acme/renamed", OLD)] {
        for offline in ["0", "1"] {
            let variables = [("HF_HUB_CACHE", cache.path().to_str().unwrap()), ("HF_HUB_OFFLINE", offline)];
            let folder = mock.fetch(source, &variables).await.unwrap();
            assert!(folder.starts_with(&cache));
            assert_eq!(commit_in(&folder), commit);
        }
    }
}

#[tokio::test]
async fn the_cache_serves_when_the_hub_does_not() {
    let mock = Mock::start().await;
    assert!(mock.fetch("acme/open", &[("HF_HUB_OFFLINE", "1")]).await.unwrap_err().contains("HF_HUB_OFFLINE"));
    assert_eq!(mock.take_requests(), 0);
    let folder = mock.fetch("acme/open", &[]).await.unwrap();
    mock.state.lock().unwrap().is_down = true;
    assert_eq!(mock.fetch("acme/open", &[]).await, Ok(folder));
    assert!(mock.fetch("acme/other", &[]).await.unwrap_err().contains("502"));
}

#[tokio::test]
async fn a_silent_hub_is_given_up() {
    let mock = Mock::start().await;
    let silent = serve(Router::new().fallback(future::pending::<()>)).await;
    assert!(mock.fetch("acme/open", &[("HF_ENDPOINT", &silent)]).await.unwrap_err().contains("did not answer"));
}

#[tokio::test]
async fn a_token_comes_from_its_variable_or_its_file() {
    let mock = Mock::start().await;
    let error = mock.fetch("acme/gated", &[]).await.unwrap_err();
    assert!(error.contains("gated: accept its terms") && error.contains("set HF_TOKEN"), "{error}");
    assert_eq!(commit_in(&mock.fetch("acme/gated", &[("HF_TOKEN", "secret")]).await.unwrap()), OLD);
    std::fs::write(mock.home.path().join("token"), "\u{feff}secret\r\n").unwrap();
    assert_eq!(commit_in(&mock.fetch("other/gated", &[]).await.unwrap()), OLD);
}

#[tokio::test]
async fn failures_name_their_cause_and_leave_no_tokenizer_behind() {
    let mock = Mock::start().await;
    for (source, cause) in [
        ("acme/unknown", "no such model"),
        ("acme/open@v9", "no such revision"),
        ("acme/weights-only", "no tokenizer.json"),
        ("acme/bad-commit", "names no commit"),
        (&format!("acme/endless@{OLD}"), "config.json is larger than"),
    ] {
        let error = mock.fetch(source, &[]).await.unwrap_err();
        assert!(error.contains(source) && error.contains(cause), "{error}");
        assert!(mock.fetch(source, &[("HF_HUB_OFFLINE", "1")]).await.is_err());
    }
}

#[tokio::test]
async fn concurrent_downloads_share_a_cache() {
    let mock = Mock::start().await;
    let fetch = async || commit_in(&mock.fetch("acme/open", &[]).await.unwrap());
    assert_eq!(future::join_all((0..4).map(|_| fetch())).await, [OLD; 4]);
}

#[tokio::test]
async fn paths_never_reach_the_hub() {
    let mock = Mock::start().await;
    assert_eq!(tokenizer_folder(mock.home.path().to_str().unwrap()).await.unwrap(), mock.home.path());
    for source in ["/no/such", "./model", "../model", "~/model", "a/b/c", "model/", "src/model", "a/b@../c", "a b", ""]
    {
        assert!(mock.fetch(source, &[]).await.unwrap_err().contains("there is no folder"), "{source}");
    }
    assert!(mock.fetch("Cargo.toml", &[]).await.unwrap_err().contains("is a file"));
    assert_eq!(mock.take_requests(), 0);
}
