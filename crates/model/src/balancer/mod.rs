//! Load balancers: which address a Service gets, which nodes may announce it, and where it stands.

mod advertisement;
mod allocate;
mod announce;
mod configuration;
mod hosting;
mod pool;
mod range;
mod request;
mod standing;

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use marline_api::ClusterNetworkSpec;
use marline_api::condition::Verdict;
use marline_api::names::{ASSIGNED_CONDITION, ASSIGNED_POOL_ANNOTATION};

pub use allocate::{Allocator, Decision, Usage};
pub use announce::{hetzner_server, plan};
pub use configuration::{Configuration, Note};
pub use hosting::Hosting;
pub use pool::{Pool, Pools, Source};
pub use range::Range;
pub use request::Request;
pub use standing::{Report, Standings};

use crate::Name;
use crate::labels::Labels;
use crate::net::Family;
use crate::node::{Node, Nodes};
use crate::parts::Part;

/// The label that keeps load balancers away from a node, whatever its value.
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// With the value `true` on a Service or a floating IP, this label keeps Marline from moving the address.
pub const IGNORE_LABEL: &str = "hcloud-ip-floater.cstl.dev/ignore";

/// What every decision about announcing depends on.
#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub settings: &'a ClusterNetworkSpec,
    pub nodes: &'a Nodes,
    pub configuration: &'a Configuration,
}

impl Cluster<'_> {
    /// Why a node announces nothing, if it does not.
    pub fn barred(&self, node: &Node) -> Option<Verdict> {
        barred(self.settings, node)
    }
}

/// Why a node announces nothing, if it does not.
pub fn barred(settings: &ClusterNetworkSpec, node: &Node) -> Option<Verdict> {
    let included = settings.load_balancer.as_ref().is_some_and(|it| it.include_excluded_nodes == Some(true));
    if let Some(off) = Part::LoadBalancer.off(settings, Some(node), None) {
        Some(off)
    } else if !included && node.labels.get(EXCLUDE_LABEL).is_some() {
        let remedy = "Remove it, or set spec.loadBalancer.includeExcludedNodes of ClusterNetwork default to true";
        Some(Verdict::bad("Excluded", format!("The Node has the label {EXCLUDE_LABEL}. {remedy}")))
    } else {
        let message = "The Node has the condition NetworkUnavailable, which its pod network sets and clears";
        node.network_unavailable.then(|| Verdict::bad("NetworkUnavailable", message))
    }
}

/// What announcing needs to know of a Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balanced {
    pub assignments: Vec<Assignment>,
    pub external_ips: Vec<IpAddr>,
    pub labels: Labels,
    /// Whether it has `externalTrafficPolicy: Local`.
    pub local: bool,
    /// In IPv4 and in IPv6.
    pub served: [Served; 2],
}

impl Balanced {
    pub fn served(&self, family: Family) -> &Served {
        &self.served[family as usize]
    }
}

/// The nodes through which a Service answers the outside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Served {
    Everywhere,
    /// Under `externalTrafficPolicy: Local`, those that have an endpoint.
    On(BTreeSet<Name>),
    /// It has no endpoint.
    #[default]
    Nowhere,
}

impl Served {
    pub fn is_on(&self, node: &str) -> bool {
        match self {
            Self::On(nodes) => nodes.contains(node),
            other => other.is_somewhere(),
        }
    }

    pub fn is_somewhere(&self) -> bool {
        *self != Self::Nowhere
    }
}

/// An address of a Service, with the pool that it came from if Marline has recorded one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub address: IpAddr,
    pub pool: Option<String>,
}

impl Assignment {
    /// The addresses in a Service's status.
    fn all(service: &core::Service) -> Vec<Self> {
        let pools: Vec<_> = recorded_pools(service).collect();
        let addresses = ingress(service).iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok());
        let pool = |position| pools.get(position).or(pools.first()).cloned();
        addresses.enumerate().map(|(position, address)| Self { address, pool: pool(position) }).collect()
    }

    /// The addresses that the controller has given out or adopted. Any others belong to another load balancer, even
    /// if a pool contains them.
    pub(crate) fn adopted(service: &core::Service) -> Vec<Self> {
        if recorded_pools(service).next().is_some() { Self::all(service) } else { Vec::new() }
    }
}

/// Replacing a Service drops the annotation and keeps the status, where each message of success names the pools.
fn recorded_pools(service: &core::Service) -> impl Iterator<Item = String> {
    let mut conditions = service.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let assigned = conditions.find(|it| it.type_ == ASSIGNED_CONDITION && it.status == "True");
    let named = assigned
        .into_iter()
        .flat_map(|it| it.message.split(" pool ").skip(1))
        .filter_map(|rest| rest.split([' ', ',', ';']).next());
    let annotated = annotation(service, ASSIGNED_POOL_ANNOTATION).map(|pools| pools.split(','));
    let pools: Vec<_> = annotated.map_or_else(|| named.collect(), Iterator::collect);
    pools.into_iter().take(2).map(excerpt)
}

pub(crate) fn ingress(service: &core::Service) -> &[core::LoadBalancerIngress] {
    service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref()).unwrap_or_default()
}

fn annotation<'a>(service: &'a core::Service, key: &str) -> Option<&'a str> {
    service.metadata.annotations.as_ref()?.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

/// An annotation can be far longer than any name, and than a condition's message may be.
fn excerpt(text: &str) -> String {
    text.chars().take(256).collect()
}
