//! Machines outside the cluster. When a cluster splits in half, the side that still hears one was not the one cut off.

use std::collections::VecDeque;
use std::time::Duration;

use marline_model::net::Mac;

use crate::neighbour::Question;

/// How many are remembered, how often they are asked, and for how long an answer counts.
const REMEMBERED: usize = 3;
const ASK_EVERY: Duration = Duration::from_millis(200);
const FRESH: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Witnesses {
    /// Each with its link and the question that it will answer, the latest first.
    known: VecDeque<(String, Mac, Question)>,
    heard: Option<Duration>,
    asked: Option<Duration>,
}

impl Witnesses {
    pub fn hear(&mut self, now: Duration, link: &str, mac: Mac, question: Question) {
        self.known.retain(|(_, other, _)| *other != mac);
        self.known.push_front((link.into(), mac, question));
        self.known.truncate(REMEMBERED);
        self.heard = Some(now);
    }

    /// Those to ask now, in a time of doubt.
    pub fn due(&mut self, now: Duration) -> impl Iterator<Item = &(String, Mac, Question)> {
        let due = self.asked.is_none_or(|asked| now.saturating_sub(asked) >= ASK_EVERY);
        self.asked = if due { Some(now) } else { self.asked };
        self.known.iter().filter(move |_| due)
    }

    /// Whether one has been heard since the doubt began at `since`, and lately.
    pub fn vouch(&self, since: Duration, now: Duration) -> bool {
        self.heard.is_some_and(|heard| heard >= since && now.saturating_sub(heard) < FRESH)
    }
}
