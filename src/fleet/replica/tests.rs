use super::*;
use crate::config::Config;
use crate::fleet::members::{self, Addresses};
use crate::fleet::probe::Access;
use crate::fleet::{FleetSettings, scrape};

/// `keys` are the pool's.
fn spec(keys: &str) -> ReplicaSpec {
    let config = Config::parse(&format!("[pools.p]\nreplicas = ['gpu']\n{keys}"), ".".as_ref()).unwrap();
    members::specs(FleetSettings::of(&config), &config.pools["p"], &Access::default(), &Addresses::new())
        .unwrap()
        .remove(0)
}

/// A healthy replica of the model `m`.
fn replica(keys: &str) -> ReplicaState {
    let mut replica = ReplicaState::new(spec(&format!("model = 'm'\n{keys}")), false).0;
    replica.handle_models(Ok(vec![ModelCard { id: "m".into(), root: None, parent: None, max_model_len: None }]), 0);
    pass(&mut replica);
    replica
}

fn pass(replica: &mut ReplicaState) {
    replica.handle_health(Ok(([127, 0, 0, 1], 80).into()));
}

#[test]
fn a_pools_new_model_is_held_against_the_last_list() {
    let mut replica = replica("");
    replica.handle_spec(spec("model = 'n'"));
    assert_eq!(replica.problem().unwrap(), r#"it does not serve `n`, but ["m"]"#);
    replica.handle_spec(spec("model = 'm'"));
    assert_eq!(replica.problem(), None);
}

#[test]
fn only_a_closed_port_is_taken_for_a_restart() {
    let mut replica = replica("");
    let mut fail = |error| {
        replica.handle_health(Err(error));
        (replica.problem().is_none(), replica.restarts)
    };
    assert_eq!(fail(ProbeError::Local(String::new())), (true, 0));
    assert_eq!(fail(ProbeError::Status(503, String::new())), (false, 0));
    assert_eq!(fail(ProbeError::Refused(String::new())), (false, 1));
    assert_eq!(fail(ProbeError::Refused(String::new())), (false, 1));
}

#[test]
fn an_adapter_that_runs_on_any_engine_is_not_unloaded() {
    let mut replica = replica("adapters.a.path = '/a'");
    let minutes = Time::from_mins;
    replica.loader.handle_listing(replica.spec.adapters.to_vec(), minutes(0));
    let page = r#"vllm:num_requests_running{engine="0"} 0
vllm:num_requests_running{engine="1"} 1
vllm:lora_requests_info{running_lora_adapters="a"} 1"#;
    replica.handle_metrics(Ok(scrape::parse(page)), minutes(9));
    let mut unloads = |now| {
        replica.sweep_adapters(now);
        replica.loader.poll_action().is_some()
    };
    assert!(!unloads(minutes(11)));
    assert!(unloads(minutes(19)));
}

#[test]
fn the_configured_adapter_slots_need_no_metrics() {
    assert_eq!(replica("adapter_slots = 3").engines[0].candidate.adapter_slots, Some(3));
}

#[test]
fn the_block_size_needs_no_kv_size() {
    assert_eq!(replica("block_size = 32").engines[0].candidate.prefixes.block_tokens(), 32);
}
