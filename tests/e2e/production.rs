//! `docs/production.md`, followed with its own commands and files. Only addresses and paths are replaced.

use std::fs;
use std::net::TcpStream;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::nginx::Nginx;
use crate::support::*;

const PAGE: &str = include_str!("../../docs/production.md");
const CONFIG: &str = include_str!("../../configs/production.toml");
const ADMIN_TOKEN: &str = "a-token-of-sufficient-length";

/// The contents of the code blocks under a heading of the page.
fn blocks(heading: &str) -> Vec<&'static str> {
    let section = PAGE.split("\n## ").find(|section| section.lines().next().unwrap().ends_with(heading)).unwrap();
    let fenced = section.split("```").skip(1).step_by(2);
    fenced.map(|block| block.split_once('\n').unwrap().1).collect()
}

/// Moves the page's absolute paths into the folder that stands for one host's disk.
fn on_disk(text: &str, disk: &Path) -> String {
    let mut text = text.to_owned();
    for folder in ["/etc/expediter", "/var/lib/expediter", "/var/backups/expediter", "/mnt/"] {
        text = text.replace(folder, &format!("{}{folder}", disk.display()));
    }
    text
}

/// Runs commands on a gateway's host, and gives what they printed.
#[track_caller]
fn shell(gateway: &Gateway, commands: &str, variables: &[(&str, &str)]) -> String {
    let binaries = Path::new(env!("CARGO_BIN_EXE_expediter")).parent().unwrap();
    let mut shell = command("sh");
    shell.args(["-ec", &on_disk(commands, gateway.folder.path())]);
    shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    shell.env("EXPEDITER_ADMIN", &gateway.admin);
    shell.env("EXPEDITER_ADMIN_TOKEN", ADMIN_TOKEN);
    shell.env("no_proxy", "*");
    shell.envs(variables.iter().copied());
    let (is_done, output) = run(&mut shell);
    assert!(is_done, "{commands}\n{output}");
    output
}

/// Gives a running server the page's lines of `redis.conf`.
fn configure(redis: &Redis) {
    let directives = Vec::from_iter(blocks("Start Redis")[0].lines());
    // The password is set last, since the test's own client has none.
    for directive in directives.iter().rev() {
        redis.run::<()>(&format!("CONFIG SET {directive}"));
    }
}

fn install_gateway(redis: &Redis, replicas: &[String]) -> Gateway {
    let disk = TempDir::new().unwrap();
    let config = on_disk(CONFIG, disk.path())
        .replace("0.0.0.0:8080", "127.0.0.1:0")
        .replace("0.0.0.0:9090", "127.0.0.1:0")
        .replace("10.0.0.10", "127.0.0.1")
        .replace("redis://10.0.0.20:6379", &redis.url())
        .replace("http://10.0.1.1:8000", &replicas[0])
        .replace("http://10.0.1.2:8000", &replicas[1]);
    assert!(!config.contains("10.0.") && !config.contains("0.0.0.0"), "an address was not replaced:\n{config}");

    let etc = disk.path().join("etc/expediter");
    fs::create_dir_all(&etc).unwrap();
    fs::create_dir_all(disk.path().join("var/backups/expediter")).unwrap();
    fs::write(etc.join("expediter.toml"), &config).unwrap();
    fs::write(etc.join("admin-token"), ADMIN_TOKEN).unwrap();
    fs::write(etc.join("redis-password"), "PASSWORD").unwrap();
    // `Gateway::start_again` looks for the file here.
    fs::write(disk.path().join("expediter.toml"), &config).unwrap();
    let gateway = Gateway::spawn(expediter().arg("serve").arg("--config").arg(etc.join("expediter.toml")), disk);
    gateway.await_ready();
    gateway
}

/// The word after `label` on a line that `expediter key add` printed.
fn printed(output: &str, label: &str) -> String {
    output.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim().to_owned()
}

fn stop(gateway: &mut Gateway) {
    gateway.signal(Signal::TERM);
    assert!(gateway.await_exit().success());
    // The kernel closes an io_uring's sockets a moment after its process has gone.
    eventually("its port is closed", || TcpStream::connect(&gateway.address).err());
}

/// Sends the page's request through nginx, and gives the number of its prompt's tokens.
fn ask(nginx: &Nginx, host: &Gateway, key: &str) -> u64 {
    let curl = blocks("Make a tenant and a key")[1].replace("10.0.0.10", &nginx.address);
    let output = shell(host, &format!("exec 2>/dev/null\n{curl}"), &[("KEY", key)]);
    let answer: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(answer["usage"]["completion_tokens"], 20, "{output}");
    answer["usage"]["prompt_tokens"].as_u64().unwrap()
}

#[test]
fn the_production_page_leads_to_a_bill_and_its_backup_restores() {
    let fleet = simulate(|settings| {
        settings.model = "meta-llama/Llama-3.1-8B-Instruct".into();
        settings.replicas = 2;
        settings.fixed_pace = Some(std::time::Duration::ZERO);
    });
    let mut redis = Redis::start();
    configure(&redis);
    let mut gateways = [install_gateway(&redis, &fleet.urls()), install_gateway(&redis, &fleet.urls())];
    let nginx = Nginx::start(&gateways);

    // A key that is made on one gateway works on both.
    let key = printed(&shell(&gateways[0], blocks("Make a tenant and a key")[0], &[]), "key ");
    let mut input_tokens = ask(&nginx, &gateways[0], &key);
    let request = chat(json!({"model": "chat", "max_tokens": 20}));
    for gateway in &gateways {
        assert_eq!(gateway.get_as("unknown", "/v1/models").status(), 401);
        let reply = gateway.post_as(&key, CHAT, &request);
        assert_eq!(reply.header("x-ratelimit-limit-requests"), Some("600"));
        input_tokens += reply.json()["usage"]["prompt_tokens"].as_u64().unwrap();
    }

    // The bill needs both journals. Records and spend reach the disk a moment after their requests end.
    let month = jiff::Timestamp::now().strftime("%Y-%m").to_string();
    let amount = (input_tokens * 15 + 3 * 20 * 60) as f64 / 1e8;
    eventually("the bill is whole", || {
        let bills = shell(&gateways[0], blocks("Send the bills")[0], &[("MONTH", &month)]);
        let row = bills.lines().find(|line| line.contains("acme"))?;
        row.split(',').any(|cell| cell.parse() == Ok(amount)).then_some(())
    });
    for gateway in &gateways {
        eventually("it knows the whole spend", || {
            (gateway.get_as(&key, "/v1/usage").json()["requests"] == 3).then_some(())
        });
    }
    // A change is acknowledged only once the state is on disk, with that spend in it.
    shell(&gateways[0], "expediter tenant set other", &[]);
    for gateway in &gateways {
        shell(gateway, blocks("Back up")[0], &[]);
    }
    let spend = gateways[0].get_as(&key, "/v1/usage").json()["spend"].take();
    let later_key = printed(&shell(&gateways[0], "expediter key add --tenant acme", &[]), "key ");

    // One gateway is lost, and its successor starts with nothing.
    stop(&mut gateways[1]);
    shell(&gateways[1], "rm -r /var/lib/expediter", &[]);
    gateways[1].start_again(&mut expediter());
    assert_eq!(gateways[1].get_as(&later_key, "/v1/usage").json()["spend"], spend);

    // Both are lost, and Redis with them.
    drop(nginx);
    for gateway in &mut gateways {
        stop(gateway);
    }
    redis.restart();
    configure(&redis);
    for gateway in &mut gateways {
        shell(gateway, blocks("Restore")[0], &[]);
        gateway.start_again(&mut expediter());
    }
    for gateway in &gateways {
        eventually("the spend is back", || (gateway.get_as(&key, "/v1/usage").json()["spend"] == spend).then_some(()));
        assert_eq!(gateway.get_as(&later_key, "/v1/models").status(), 401);
    }
    ask(&Nginx::start(&gateways), &gateways[0], &key);
}
