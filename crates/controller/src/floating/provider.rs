//! What Marline needs of a provider of floating IPs.

use std::time::Duration;

use ipnet::IpNet;
use marline_api::condition::Verdict;

pub type Id = u64;
pub type Outcomes = Vec<(Id, Result<(), Fault>)>;

#[derive(Clone, Debug)]
pub struct FloatingIp {
    pub id: Id,
    /// One IPv4 address, or an IPv6 prefix.
    pub prefix: IpNet,
    pub server: Option<Id>,
    /// Whether the provider has cut it off.
    pub blocked: bool,
}

/// Why a request failed, and how long to wait at most before the next.
#[derive(Clone, Debug)]
pub struct Fault {
    pub verdict: Verdict,
    pub patience: Duration,
}

/// All calls block. None creates or deletes anything.
pub trait Provider: Send + Sync {
    /// The floating IPs that Marline may move.
    fn floating_ips(&self) -> Result<Vec<FloatingIp>, Fault>;

    /// The server that a Node is.
    fn server(&self, node: &str, provider_id: Option<&str>) -> Result<Id, Fault>;

    /// Starts an action that brings a floating IP to a server, or a step nearer to it.
    fn assign(&self, ip: Id, server: Id) -> Result<Id, Fault>;

    /// Those of the actions that have ended, each with its outcome.
    fn outcomes(&self, actions: &[Id]) -> Result<Outcomes, Fault>;
}
