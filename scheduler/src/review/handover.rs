//! What one process has learned of a pool, for the process that replaces it.
//!
//! The names of the fields here, and in the types that they hold, are a format between releases.

use serde::{Deserialize, Serialize};

use super::Review;
use super::learner::Learner;
use crate::candidate::Candidate;
use crate::engine::Rotation;
use crate::prefix::Contents;
use crate::scheduler::{PoolFigures, Scheduler};
use crate::sessions::Table;
use crate::sizing::Sizing;
use crate::speed::Speed;

#[derive(Deserialize, Serialize)]
pub struct Handover {
    habits: PoolFigures,
    sizing: Sizing,
    engines: Vec<EngineHandover>,
    #[serde(default)]
    sessions: Table,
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
        let mut engines = Vec::new();
        for candidate in candidates {
            engines.push(EngineHandover {
                name: candidate.engine.name.clone(),
                speed: candidate.speed,
                learner: self.tracked(candidate.engine.id).learner.clone(),
                is_in_rotation: candidate.rotation == Rotation::In,
                prefixes: candidate.prefixes.contents(),
            });
        }
        Handover {
            habits: pool.figures(),
            sizing: self.sizing.clone(),
            engines,
            sessions: pool.sessions.table().clone(),
        }
    }

    /// An engine that was out of rotation starts on trial.
    pub fn inherit(&mut self, handover: Handover, pool: &Scheduler, candidates: &mut [&mut Candidate]) {
        self.track(candidates);
        self.sizing = handover.sizing;
        pool.set_figures(handover.habits);
        *pool.sessions.table() = handover.sessions;
        for engine in handover.engines {
            let Some(candidate) = candidates.iter_mut().find(|it| it.engine.name == engine.name) else { continue };
            candidate.speed = engine.speed;
            candidate.rotation = if engine.is_in_rotation { Rotation::In } else { Rotation::Trial };
            candidate.prefixes.fill(engine.prefixes);
            self.tracked(candidate.engine.id).learner = engine.learner;
        }
    }
}
