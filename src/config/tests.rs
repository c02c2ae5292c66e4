use shard::settings::Driver;

use super::*;

const POOL: &str = "[pools.a]\nmodel = 'm'\nreplicas = ['http://a']\n";

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, Path::new("."))
}

fn error_in(text: &str) -> String {
    let start = || {
        let config = parse(text)?;
        config.check_door()?;
        config.shards.settings(&[0, 1])
    };
    format!("{:#}", start().unwrap_err())
}

#[test]
fn an_unknown_key_names_its_line_and_the_nearest_known_one() {
    assert_eq!(error_in(&format!("{POOL}\nalias = ['x']")), "line 5: unknown key `alias`; did you mean `aliases`?");
    let nested = "[pools.a]\nmodel = 'm'\nreplicas = [\n{ url = 'http://a', zoen = 'b' }]";
    assert_eq!(error_in(nested), "line 4: unknown key `zoen`; did you mean `zone`?");
}

#[test]
fn a_key_that_is_no_near_miss_gets_no_suggestion() {
    for key in ["tpm", "rpm", "max_budget", "max_tokens", "models"] {
        let error = error_in(&format!("{POOL}[tenants.t]\nkey_sha256 = []\n{key} = 1"));
        assert!(error.starts_with(&format!("line 6: unknown key `{key}`")) && !error.contains("mean"), "{error}");
    }
}

#[test]
fn a_bad_digest_is_named_by_its_own_line_and_none_is_dropped() {
    let digest = "ab".repeat(32);
    let with = |last: &str| format!("{POOL}[tenants.t]\nkey_sha256 = [\n'{digest}',\n'{digest}  key.txt',\n{last}\n]");
    assert_eq!(parse(&with("")).unwrap().tenants["t"].key_sha256.len(), 2);
    for bad in
        ["'sk-secret'".to_owned(), "7".to_owned(), format!("'{digest} {digest}'"), format!("'{digest}, {digest}'")]
    {
        let error = error_in(&with(&bad));
        assert!(error.starts_with("line 8: ") && !error.contains("secret"), "{error}");
    }
}

#[test]
fn spaces_round_a_name_are_dropped_and_pointed_out() {
    let config = parse(&format!("{POOL}aliases = ['best ']")).unwrap();
    assert_eq!(config.pools["a"].aliases, ["best"]);
    assert!(config.notes[0].text.contains("\"best \""));
}

#[test]
fn each_mistake_names_its_cause() {
    for (addition, cause) in [
        ("[poller]\ninterval = 500", "line 5: `500` is not a duration"),
        ("[poller]\ninterval = '0s'", "at least 1ms"),
        ("[shards]\ndriver = 'iouring'", "did you mean `io_uring`?"),
        ("[shards]\nring_entries = 1", "from 256 to 32768"),
        ("[shards.cpu.7]\nring_entries = 512", "[shards.cpu.7] names no shard"),
        ("[limits]\nmax_body = 'lots'", "is not a size"),
        ("[server]\nlisten = '0.0.0.0:80'", "allow_anonymous"),
        ("[pools.b]\nmodel = 'm'\nreplicas = ['http://b']", "owns_model"),
        ("[pools.b]\nmodel = 'm'\nowns_model = true\nreplicas = ['http://b']", "[pools.a] does not own its model"),
        ("[pools.b]\nmodel = 'n'\naliases = ['m']\nreplicas = ['http://b']", "leads to both"),
        ("[pools.b]\nmodel = 'n'\nreplicas = ['http://a/v1']", "listed already"),
        ("[pools.b]\nmodel = 'n'", "the key `replicas` is missing"),
        (
            "[tenants.t]\nkey_sha256 = []\nmax_in_flight = 0",
            "line 6: `max_in_flight` must be a whole number from 1 up; leave",
        ),
        ("[tenants.t]\nkey_sha256 = []\ntokens_per_second = '20k'", "`tokens_per_second` must be a number, without"),
        ("aliases = 'best'", "line 4: `aliases` must be a list"),
        ("resume = 'yes'", "`resume` must be true or false"),
        ("[pools.llama-3.1-8b]", "needs quotes, as in [pools.\"llama-3.1-8b\"]"),
        ("[tenants.acme.com]", "needs quotes, as in [tenants.\"acme.com\"]"),
        ("[usage.ship]\nredis = 'cache'", "[usage] needs a `path`"),
        ("[sign_in]\nissuer = 'http://login'\naudience = 'a'\ntenant_claim = 't'", "http:// is only for loopback"),
        ("[sign_in]\nissuer = 'https://login'\naudience = ''\ntenant_claim = 't'", "`audience` is empty"),
        ("[sign_in]\nissuer = 'https://login'\naudience = 'a'\ntenant_claim = 't'", "no tenant that a token"),
        ("chat_template = 'missing.jinja'", "missing.jinja"),
    ] {
        let error = error_in(&format!("{POOL}{addition}"));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn one_core_overrides_the_settings_of_all() {
    let shards = "[shards]\ncpus = '1-2'\nring_entries = 512\nclient_buffer = '8KiB'\n\
                  [shards.cpu.2]\nring_entries = 8192\ndriver = 'epoll'";
    let settings = parse(&format!("{POOL}{shards}")).unwrap().shards.settings(&[0]).unwrap();
    let seen: Vec<_> = settings.iter().map(|s| (s.cpu, s.ring_entries, s.client_buffer, s.driver)).collect();
    assert_eq!(seen, [(1, 512, 8192, Driver::IoUring), (2, 8192, 8192, Driver::Epoll)]);
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let folder = tempfile::tempdir().unwrap();
    let windows = format!("\u{feff}{}", POOL.replace('\n', "\r\n"));
    for bytes in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let path = folder.path().join("expediter.toml");
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(Config::load(&path).unwrap(), parse(POOL).unwrap());
    }
}

#[test]
fn an_admins_key_is_nobody_elses_and_its_role_is_a_viewers_unless_it_says() {
    let key = format!("key_sha256 = '{}'\n", "ab".repeat(32));
    let one_admin = format!("[server]\nadmin = '0.0.0.0:9090'\n{POOL}[admins.a]\n{key}");
    assert_eq!(parse(&one_admin).unwrap().admins["a"].role, Role::Viewer);
    let empty_key = shard::wire::digest::hex(&shard::wire::digest::sha256(b""));
    for (addition, cause) in [
        (format!("[admins.b]\n{key}"), "[admins.b] has a key that [admins.a] has too"),
        (format!("[tenants.b]\n{key}"), "[admins.a] has a key that [tenants.b] has too"),
        (format!("[admins.b]\nkey_sha256 = '{empty_key}'"), "the digest of an empty key"),
        ("[admins.b]".to_owned(), "`key_sha256` is missing"),
        ("role = 'admn'".to_owned(), "did you mean `admin`?"),
    ] {
        let error = error_in(&format!("{one_admin}{addition}"));
        assert!(error.contains(cause), "{error}");
    }
}
