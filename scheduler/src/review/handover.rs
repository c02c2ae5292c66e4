//! What one process has learned of a pool, for the process that replaces it.

use serde::{Deserialize, Serialize};

use super::Review;
use super::learner::Learner;
use crate::candidate::Candidate;
use crate::engine::Rotation;
use crate::prefix::Contents;
use crate::scheduler::{PoolFigures, Scheduler};
use crate::sizing::Sizing;
use crate::speed::Speed;

#[derive(Deserialize, Serialize)]
pub struct Handover {
    habits: PoolFigures,
    sizing: Sizing,
    engines: Vec<EngineHandover>,
}

#[derive(Deserialize, Serialize)]
struct EngineHandover {
    name: String,
    speed: Speed,
    learner: Learner,
    is_in_rotation: bool,
    prefixes: Contents,
}

impl Review {
    pub fn hand_over(&mut self, pool: &Scheduler, candidates: &[&mut Candidate]) -> Handover {
        self.track(candidates);
        let known = |candidate: &&mut Candidate| EngineHandover {
            name: candidate.engine.name.clone(),
            speed: candidate.speed,
            learner: self.engines[&candidate.engine.id].learner.clone(),
            is_in_rotation: candidate.rotation == Rotation::In,
            prefixes: candidate.prefixes.contents(),
        };
        Handover {
            habits: pool.figures(),
            sizing: self.sizing.clone(),
            engines: candidates.iter().map(known).collect(),
        }
    }

    /// An engine that was out of rotation starts on trial.
    pub fn inherit(
        &mut self,
        Handover { habits, sizing, engines }: Handover,
        pool: &Scheduler,
        candidates: &mut [&mut Candidate],
    ) {
        self.track(candidates);
        self.sizing = sizing;
        pool.set_figures(habits);
        for EngineHandover { name, speed, learner, is_in_rotation, prefixes } in engines {
            let Some(candidate) = candidates.iter_mut().find(|it| it.engine.name == name) else { continue };
            (candidate.speed, candidate.rotation) =
                (speed, if is_in_rotation { Rotation::In } else { Rotation::Trial });
            candidate.prefixes.fill(prefixes);
            self.engines.entry(candidate.engine.id).or_default().learner = learner;
        }
    }
}
