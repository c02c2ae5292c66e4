//! What can go wrong with a replica, of which no router is told.

/// Something that a sound replica does, and that the engine model alone would not predict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Surprise {
    /// Each request waits in front of the engine, the longer the more streams there are
    Delay,
    /// Steps take twice as long for 30 to 60 s of every four minutes
    Slowdown,
    /// Requests that no gateway sent take about a quarter of the replica
    Bypass,
}

/// How a replica fails while it passes `/health`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Sickness {
    /// Answers 500 to everything
    Errors,
    /// Answers 503 to everything
    Declines,
    /// Answers 200, with a web page
    Nonsense,
    /// Takes requests and never answers them
    Silent,
    /// Does so with one request in a hundred, and serves the rest
    Swallows,
    /// Never answers, and its metrics say that it sleeps
    Asleep,
    /// Closes each stream's connection after its first token
    Breaks,
    /// Ends each answer with the finish reason `abort` after its first token
    Aborts,
    /// Sends nothing more after each stream's first token
    Stalls,
    /// Takes ten times as long for everything
    Slow,
    /// Stops in its tracks, and goes on when it is cured
    Frozen,
}

impl Sickness {
    /// Whether a request vanishes before it reaches the engine.
    pub fn swallows(sickness: Option<Self>, rng: &mut fastrand::Rng) -> bool {
        match sickness {
            Some(Self::Silent | Self::Asleep) => true,
            Some(Self::Swallows) => rng.u32(..100) == 0,
            _ => false,
        }
    }

    /// How many times as long a step takes.
    pub fn slowness(sickness: Option<Self>) -> f64 {
        if sickness == Some(Self::Slow) { 10.0 } else { 1.0 }
    }
}
