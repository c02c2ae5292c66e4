//! Company sign-in, against a scripted provider. `tests/sdks/sign-in.test.js` has a real one.

use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::signature::{Ed25519KeyPair, KeyPair};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::batches::client::{BATCHES, Client, chats};
use crate::guards::{behind_tls, certify};
use crate::support::*;

const DISCOVERY: &str = "/.well-known/openid-configuration";

/// A key's id is its seed.
struct Provider {
    pages: Mock,
    issuer: String,
}

fn key_pair(seed: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Provider {
    fn start() -> Self {
        let pages = Mock::start();
        let provider = Self { issuer: pages.url.clone(), pages };
        provider.announce(&format!("{}/keys", provider.issuer));
        provider.publish(&[1]);
        provider
    }

    fn announce(&self, jwks_uri: &str) {
        self.pages.set_page(DISCOVERY, 200, &json!({"issuer": self.issuer, "jwks_uri": jwks_uri}).to_string());
    }

    fn publish(&self, seeds: &[u8]) {
        let jwk = |&seed: &u8| json!({"kty": "OKP", "crv": "Ed25519", "kid": seed.to_string(), "x": base64(key_pair(seed).public_key())});
        self.pages.set_page("/keys", 200, &json!({"keys": Vec::from_iter(seeds.iter().map(jwk))}).to_string());
    }

    /// More settings may follow.
    fn config(&self) -> String {
        let issuer = &self.issuer;
        format!("[sign_in]\nissuer = '{issuer}'\naudience = 'gateway'\ntenant_claim = 'team'\nrefresh = '50ms'\n")
    }

    /// For `ada` of the tenant `a`, unless `changes` say otherwise.
    fn sign(&self, header: Value, seed: u8, changes: Value) -> String {
        let mut claims = json!({"iss": self.issuer, "aud": "gateway", "sub": "ada", "team": "a", "exp": now() + 600});
        json_patch::merge(&mut claims, &changes);
        let message = format!("{}.{}", base64(header.to_string()), base64(claims.to_string()));
        format!("{message}.{}", base64(key_pair(seed).sign(message.as_bytes())))
    }

    fn token_by(&self, seed: u8, changes: Value) -> String {
        self.sign(json!({"alg": "EdDSA", "kid": seed.to_string()}), seed, changes)
    }

    fn token(&self, changes: Value) -> String {
        self.token_by(1, changes)
    }
}

/// With one shard, so that a token that has been seen has been seen by all.
fn config(urls: &[impl AsRef<str>], rest: &str) -> String {
    format!("{}[tenants.a]\n[shards]\ncpus = [{}]\n{rest}", pool(urls), host::cpus::allowed()[0])
}

fn status(gateway: &Gateway, token: &str) -> u16 {
    gateway.get_as(token, "/v1/models").status()
}

#[track_caller]
fn assert_refused(gateway: &Gateway, token: &str, cause: &str) {
    let reply = gateway.get_as(token, "/v1/models");
    reply.expect_error(401, "invalid_api_key");
    assert!(reply.text().contains(cause), "{} lacks {cause}", reply.text());
}

#[test]
fn a_token_works_as_a_key_does_and_its_subject_is_the_user() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let rest = [&tenant("b", ""), JOURNAL, &provider.config()].concat();
    let gateway = Gateway::start(&config(&[&replica.url], &rest));
    let token = provider.token(json!({"aud": ["wiki", "gateway"], "team": ["a"], "nbf": now() + 20}));

    // In the header of Anthropic's SDKs, and then beside another tenant's key.
    for headers in [format!("x-api-key: {token}\r\n"), format!("{}x-api-key: b\r\n", bearer(&token))] {
        let mut client = gateway.connect();
        client.send(post_bytes(CHAT, &headers, &chat(json!({"user": "grace"}))));
        let exchange = replica.next();
        assert!(exchange.request.header("x-api-key").or(exchange.request.header("authorization")).is_none());
        exchange.answer();
        assert_eq!(client.reply().status(), 200);
    }
    let who = Vec::from_iter(gateway.records(2).iter().map(|record| json!([record["tenant"], record["user"]])));
    assert_eq!(who, [json!(["a", "ada"]), json!(["b", "grace"])]);
    assert_eq!(gateway.get_as(&token, "/v1/usage").json()["tenant"], "a");
}

#[test]
fn a_group_makes_an_admin_whom_the_audit_names() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let with = |groups: &str| [STATE, &config(&[&replica.url], &provider.config()), groups].concat();
    let gateway = Gateway::start(&with("admin_groups = ['platform', 'on-call']\n"));
    let admin = provider.token(json!({"team": null, "groups": ["staff", "on-call"]}));
    gateway.must(&format!("tenant set b --token {admin}"));
    assert!(gateway.must(&format!("audit --token {admin}")).contains("user:ada"));
    assert_refused(&gateway, &admin, "has no `team`");

    let assert_is_no_admin = |token: &str, cause: &str| {
        let (is_done, report) = gateway.order(&["tenant", "list", "--token", token]);
        assert!(!is_done && report.contains(cause), "{report}");
    };
    assert_is_no_admin("", "needs the admin token");
    assert_is_no_admin(&provider.token(json!({"groups": ["staff"]})), "none of the `admin_groups`");
    assert_is_no_admin(&provider.token(json!({"groups": "platform", "aud": "wiki"})), "audience");
    assert_is_no_admin(&provider.token(json!({"groups": "platform", "exp": now() - 1})), "has expired");
    let forged = provider.sign(json!({"alg": "EdDSA", "kid": "1"}), 2, json!({"groups": "platform"}));
    assert_is_no_admin(&forged, "signature is not valid");

    gateway.rewrite(&with("admin_groups = ['platform']\n"));
    gateway.must(&format!("reload --token {admin}"));
    assert_is_no_admin(&admin, "none of the `admin_groups`");
}

#[test]
fn a_good_token_is_checked_once_and_still_expires() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let gateway = Gateway::start(&config(&[&replica.url], &provider.config()));
    let token = provider.token(json!({}));
    assert_eq!(status(&gateway, &token), 200);
    let checks = gateway.metric("sign_in_checks_total");
    for _ in 0..20 {
        assert_eq!(status(&gateway, &token), 200);
    }
    assert_eq!(gateway.metric("sign_in_checks_total"), checks);

    let brief = eventually("a brief token is let in", || {
        let brief = provider.token(json!({"exp": now() + 2}));
        (status(&gateway, &brief) == 200).then_some(brief)
    });
    let checks_with_brief = gateway.metric("sign_in_checks_total");
    assert!(checks_with_brief > checks);
    eventually("it expires", || (status(&gateway, &brief) == 401).then_some(()));
    assert_refused(&gateway, &brief, "has expired");
    assert_eq!(gateway.metric("sign_in_checks_total"), checks_with_brief);
}

#[test]
fn tokens_that_wait_for_a_silent_provider_hold_up_nobody() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let gateway = Gateway::start(&config(&[&replica.url], &(tenant("b", "") + &provider.config())));
    let seen = provider.token(json!({}));
    assert_eq!(status(&gateway, &seen), 200);
    let checks = gateway.metric("sign_in_checks_total");

    provider.pages.freeze_page(DISCOVERY);
    let unknown = provider.token_by(2, json!({}));
    let waiting = Vec::from_iter((0..100).map(|_| gateway.send_as(&unknown, CHAT, &chat(json!({})))));
    eventually("all have come", || (gateway.metric("sign_in_checks_total") >= checks + 100.0).then_some(()));
    for credential in ["b", &seen, &provider.token(json!({"sub": "grace"}))] {
        assert_eq!(status(&gateway, credential), 200);
    }
    // A fetch takes five seconds to fail, and only then is the last of them refused.
    assert!(gateway.metric("errors_total{code=\"sign_in_unavailable\"}") < waiting.len() as f64);
}

#[test]
fn each_refusal_names_its_cause() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let gateway = Gateway::start(&config(&[&replica.url], &provider.config()));
    let with_header = |header| provider.sign(header, 1, json!({}));
    assert_eq!(status(&gateway, &with_header(json!({"alg": "EdDSA"}))), 200);
    for (token, cause) in [
        (provider.token(json!({"iss": "https://other.example"})), "issuer is not"),
        (provider.token(json!({"iss": null})), "issuer is not"),
        (provider.token(json!({"aud": "wiki"})), "audience does not include `gateway`"),
        (provider.token(json!({"aud": null})), "`aud` is missing"),
        (provider.token(json!({"exp": now() - 1})), "has expired"),
        (provider.token(json!({"exp": null})), "`exp` is missing"),
        (provider.token(json!({"exp": "never"})), "`exp` is missing or not valid"),
        (provider.token(json!({"exp": 1e300})), "`exp` is missing or not valid"),
        (provider.token(json!({"nbf": now() + 300})), "not valid yet"),
        (provider.token(json!({"sub": null})), "`sub` is missing"),
        (provider.token(json!({"sub": "a\nb"})), "`sub` is missing or not valid"),
        (provider.token(json!({"team": null})), "has no `team`"),
        (provider.token(json!({"team": ["a", "b"]})), "more than one tenant"),
        (provider.token(json!({"team": "b"})), "the tenant `b`, which does not exist"),
        (provider.token(json!({"padding": "x".repeat(16_000)})), "over 16384 bytes"),
        (provider.token_by(2, json!({})), "any of the provider's present keys"),
        (provider.sign(json!({"alg": "EdDSA", "kid": "1"}), 2, json!({})), "signature is not valid"),
        (with_header(json!({"alg": "none", "kid": "1"})), "algorithm `none` is not accepted"),
        (with_header(json!({"alg": "HS256", "kid": "1"})), "algorithm `HS256` is not accepted"),
        (with_header(json!({"alg": "RS256", "kid": "1"})), "key is not for RS256"),
        (with_header(json!({"alg": "EdDSA", "kid": "1", "crit": ["new"]})), "not a well-formed JWT"),
        ("e..".to_owned(), "not a well-formed JWT"),
        ("opaque".to_owned(), "API key is not valid"),
    ] {
        assert_refused(&gateway, &token, cause);
    }
    gateway.await_log("wrong_issuer");
    assert!(!gateway.log().contains("eyJ"));
}

#[test]
fn a_token_that_was_let_in_ends_with_its_signing_key_its_tenant_or_the_settings() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let with = |rest: &str| config(&[&replica.url], rest);
    let gateway = Gateway::start(&[STATE, &with(&provider.config())].concat());
    provider.publish(&[1, 2]);
    gateway.must("tenant set b");
    let (first, second) = (provider.token(json!({})), provider.token_by(2, json!({"org": {"team": "a"}})));
    let of_b = provider.token_by(2, json!({"team": "b"}));
    assert_eq!([&first, &second, &of_b].map(|token| status(&gateway, token)), [200; 3]);

    gateway.must("tenant remove b");
    assert_refused(&gateway, &of_b, "does not exist");

    provider.publish(&[2]);
    eventually("the key is withdrawn", || (status(&gateway, &first) == 401).then_some(()));
    let third = provider.token_by(2, json!({}));
    assert_eq!([&second, &third].map(|token| status(&gateway, token)), [200; 2]);

    gateway.rewrite(&[STATE, &with(&provider.config().replace("'\naudience", "/typo'\naudience"))].concat());
    let (is_done, report) = gateway.order(&["reload"]);
    assert!(!is_done && report.contains("would shut out everyone"), "{report}");
    gateway.reload(&[STATE, &with(&provider.config().replace("'team'", "'org.team'"))].concat());
    assert_eq!(status(&gateway, &second), 200);
    assert_refused(&gateway, &third, "has no `org.team`");
    gateway.reload(&[STATE, &with("")].concat());
    assert_refused(&gateway, &second, "API key is not valid");
}

#[test]
fn a_provider_that_is_down_locks_out_nobody_across_a_reload_an_upgrade_or_a_restart() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let config = config(&[&replica.url], &provider.config());
    let (mut stateless, mut stateful) = (Gateway::start(&config), Gateway::start(&[STATE, &config].concat()));
    let token = |user: &str| provider.token(json!({"sub": user}));
    assert_eq!(status(&stateless, &token("first")), 200);
    assert_eq!(stateless.metric("sign_in_healthy"), 1.0);
    let kept = stateful.folder.path().join("state/sign-in-keys.json");
    eventually("the keys are kept", || kept.exists().then_some(()));

    provider.pages.set_page("/keys", 500, "");
    stateless.await_log("the provider's last keys stay in use");
    assert_eq!(stateless.metric("sign_in_healthy"), 0.0);
    stateless.get_as(&provider.token_by(2, json!({})), "/v1/models").expect_error(503, "sign_in_unavailable");
    stateless.reload(&config.replace("50ms", "60ms"));
    assert_eq!(status(&stateless, &token("reloaded")), 200);
    let _successor = stateless.upgrade();
    stateless.await_exit();
    assert_eq!(status(&stateless, &token("upgraded")), 200);

    provider.pages.freeze_page(DISCOVERY);
    stateful.restart(Signal::KILL);
    assert_eq!(status(&stateful, &token("restarted")), 200);
}

#[test]
fn a_batch_outlives_its_token_and_ends_with_its_tenant() {
    let (provider, replica) = (Provider::start(), Mock::start());
    let rest = [&tenant("b", ""), JOURNAL, BATCHES, "max_in_flight = 1\n", &provider.config()].concat();
    let config = config(&[&replica.url], &rest);
    let gateway = Gateway::start(&config);
    let token = provider.token(json!({}));
    Client { gateway: &gateway, key: &token }.start(chats(3), json!({}));
    let first = replica.next();

    provider.publish(&[2]);
    eventually("the token is refused", || (status(&gateway, &token) == 401).then_some(()));
    first.answer();
    replica.next().answer();
    let mut third = replica.next();
    assert!(gateway.records(2).iter().all(|record| record["user"] == "ada" && record["tenant"] == "a"));

    gateway.reload(&config.replace("[tenants.a]\n", ""));
    third.connection.expect_close();
}

#[test]
fn check_says_what_is_wrong_with_the_provider() {
    let mut provider = Provider::start();
    let folder = tempfile::tempdir().unwrap();
    certify(folder.path());
    provider.issuer = behind_tls(&provider.pages.url, folder.path());
    provider.announce(&format!("{}/keys", provider.issuer));
    let check = |settings: &str| {
        let path = folder.path().join("expediter.toml");
        std::fs::write(&path, Gateway::full_config(&config(&[""; 0], settings))).unwrap();
        run(expediter().env("no_proxy", "127.0.0.1").args(["check", "--config"]).arg(path)).1
    };
    let expect = |settings: &str, finding: &str| {
        let report = check(settings);
        assert!(report.contains(finding), "{report}");
    };
    expect(&provider.config(), "invalid peer certificate");
    let settings = provider.config() + "ca_file = 'cert.pem'\n";
    expect(&settings, "ok       signing keys: 1");
    expect(&settings.replace("'\naudience", "/'\naudience"), "PROBLEM  the provider calls itself");
    provider.publish(&[]);
    expect(&settings, "PROBLEM  it has no signing key");
    provider.announce(&format!("{}/keys", provider.pages.url));
    expect(&settings, "PROBLEM  the provider's jwks_uri");
}
