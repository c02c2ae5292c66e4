use super::*;
use crate::config::Config;
use crate::fleet::members::{self, Addresses};

/// `keys` are the pool's.
fn spec(keys: &str) -> Spec {
    let config = Config::parse(&format!("[pools.p]\nreplicas = ['gpu']\n{keys}"), ".".as_ref()).unwrap();
    members::specs(&config, &config.pools["p"], &Access::default(), &Addresses::new()).unwrap().remove(0)
}

/// A healthy replica of the model `m`.
fn replica(keys: &str) -> ReplicaState {
    let mut replica = ReplicaState::new(spec(&format!("model = 'm'\n{keys}")), false).0;
    replica.handle_models(Ok(vec![ModelCard { id: "m".into(), root: None, parent: None, max_model_len: None }]), 0);
    pass(&mut replica);
    replica
}

fn pass(replica: &mut ReplicaState) {
    replica.handle_health(Ok(([127, 0, 0, 1], 80).into()), true);
}

#[test]
fn a_pools_new_model_is_held_against_the_last_list() {
    let mut replica = replica("");
    replica.handle_spec(spec("model = 'n'"));
    assert_eq!(replica.problem().unwrap(), r#"it does not serve `n`, but ["m"]"#);
    replica.handle_spec(spec("model = 'm'"));
    assert_eq!(replica.problem(), None);
}
