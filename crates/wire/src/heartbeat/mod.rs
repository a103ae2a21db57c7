//! The heartbeat protocol, by which nodes learn who lives and who claims which address.
//! `docs/architecture.md` describes it.

mod announcer;
mod message;
mod node;
mod peer;
mod witness;

use std::time::Duration;

pub use message::{Keys, MAX_DATAGRAM, Refused};
pub use node::{Action, Node};

/// How often [`Node::tick`] must be called, and so how often a silent peer is asked again.
pub const TICK: Duration = Duration::from_millis(50);
