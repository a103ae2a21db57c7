//! Marline's resource types, in the API group `marline.dev/v1`, and the names that it fixes.
//!
//! Every field is optional and an empty list means the same as an absent one. Defaults live in code, so a
//! stored object never pins one.

pub mod condition;
pub mod names;

mod cluster_network;
mod node;
mod pool;

pub use cluster_network::{ClusterNetwork, ClusterNetworkSpec, Parts, Routing, ServiceSettings, Switch};
pub use node::{MarlineNode, MarlineNodeSpec, MarlineNodeStatus};
pub use pool::{Announce, LoadBalancerPool, LoadBalancerPoolSpec, LoadBalancerPoolStatus};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// The definitions of all of Marline's resources.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    vec![ClusterNetwork::crd(), LoadBalancerPool::crd(), MarlineNode::crd()]
}
