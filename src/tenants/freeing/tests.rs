use std::sync::Weak;

use scheduler::quota::{BucketKind, Cost};
use serde_json::json;
use shard::Gateway;
use shard::api::event::Usage;
use shard::limits::money::Money;
use shard::table::tenant::Caller;
use shard::wire::digest::{hex, sha256};
use shard::workers::Workers;
use tempfile::TempDir;

use super::*;
use crate::config::Config;
use crate::tenants::Actor;

const COST: Cost = Cost { tokens: 100, certain_tokens: 100, sequences: 1 };

fn operator() -> Actor {
    Actor { name: "anyone".to_owned(), address: None }
}

struct StatefulGateway {
    tenants: Tenants,
    _folder: TempDir,
}

impl StatefulGateway {
    fn open() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut config = Config::default();
        config.server.state = Some(folder.path().to_owned());
        let gateway = Gateway::new(Vec::new(), Workers::start(1, || ()).unwrap());
        let tenants = Tenants::open(Arc::new(gateway), "test", Arc::new(config), false).unwrap();
        Self { tenants, _folder: folder }
    }

    /// Makes a tenant and a key of the same name, both with limits that no test lasts long enough to refill.
    async fn add(&self, name: &str) -> Caller {
        let limits = json!({"tokens_per_second": 0.001, "burst_tokens": 1000, "requests_per_minute": 10});
        assert!(self.tenants.set_tenant(&operator(), name, &limits, true).await.is_ok());
        let digest = sha256(name.as_bytes());
        let key = json!({"tenant": name, "key_sha256": hex(&digest), "limits": limits});
        assert!(self.tenants.add_key(&operator(), &key).await.is_ok());
        self.tenants.gateway.keys.load().get(&digest).unwrap().clone()
    }

    async fn remove(&self, name: &str) {
        assert!(self.tenants.remove_tenant(&operator(), name).await.is_ok());
    }

    /// Frees what can be freed, and counts the quotas and the meters that are left.
    async fn held(&self) -> (usize, usize) {
        // A meter's last spend, and then the fact that it was heard, each take a round.
        for _ in 0..3 {
            self.tenants.free_released().await;
            let roster = &mut self.tenants.lock().roster;
            roster.spend.note_heard(roster.entries.last_number());
        }
        (self.tenants.quotas.count(), self.tenants.lock().roster.spend.account_count())
    }
}

#[tokio::test]
async fn removed_tenants_and_their_keys_are_freed_once_their_last_request_has_ended() {
    let gateway = StatefulGateway::open();
    let mut counters = Vec::new();
    for number in 0..10 {
        let caller = gateway.add(&number.to_string()).await;
        counters.push(Arc::downgrade(&caller.tenant.state));
        for allowance in caller.allowances() {
            allowance.meter.add(Usage::default(), Money(5));
        }
    }
    let request = gateway.add("busy").await;
    assert_eq!(gateway.held().await, (22, 22));

    for number in 0..10 {
        gateway.remove(&number.to_string()).await;
    }
    gateway.remove("busy").await;
    assert_eq!(gateway.held().await, (2, 2));
    assert_eq!(counters.iter().filter_map(Weak::upgrade).count(), 0);
    drop(request);
    assert_eq!(gateway.held().await, (0, 0));
}

#[tokio::test]
async fn a_tenant_that_comes_back_has_its_spend_and_its_debt_while_its_revoked_key_holds_nothing() {
    let gateway = StatefulGateway::open();
    let caller = gateway.add("acme").await;
    for allowance in caller.allowances() {
        allowance.meter.add(Usage::default(), Money(5));
        allowance.quota.reserve(BucketKind::Tokens, COST).await.unwrap().settle(COST.tokens);
    }
    drop(caller);
    gateway.remove("acme").await;
    assert_eq!(gateway.held().await, (1, 0));

    let limits = json!({"tokens_per_second": 0.001, "burst_tokens": 1000});
    assert!(gateway.tenants.set_tenant(&operator(), "acme", &limits, true).await.is_ok());
    let report = gateway.tenants.served()[0].allowance.report(jiff::Timestamp::now()).await;
    assert_eq!(report["requests"], 1);
    assert_eq!(report["remaining"]["tokens"], 900);
}

#[tokio::test]
async fn a_table_that_a_shard_was_reading_is_freed_by_the_poller() {
    let gateway = StatefulGateway::open();
    let being_read = gateway.tenants.gateway.keys.load();
    let old_table = Arc::downgrade(&being_read);
    gateway.add("acme").await;
    drop(being_read);
    assert!(old_table.upgrade().is_some());
    gateway.tenants.free_released().await;
    assert!(old_table.upgrade().is_none());
}
