use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Empty: a node's settings are in the `ClusterNetwork` and in the Node's labels.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "marline.dev",
    version = "v1",
    kind = "MarlineNode",
    category = "marline",
    doc = "What Marline does on the Node of the same name. That node's agent writes it.",
    status = "MarlineNodeStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Pod-Network","type":"string","jsonPath":".status.conditions[?(@.type==\"PodNetwork\")].reason"}"#,
    printcolumn = r#"{"name":"Services","type":"string","jsonPath":".status.conditions[?(@.type==\"Services\")].reason"}"#,
    printcolumn = r#"{"name":"Load-Balancer","type":"string","jsonPath":".status.conditions[?(@.type==\"LoadBalancer\")].reason"}"#,
    printcolumn = r#"{"name":"Holds","type":"string","jsonPath":".status.heldAddresses"}"#,
    printcolumn = r#"{"name":"Version","type":"string","priority":1,"jsonPath":".status.version"}"#
)]
pub struct MarlineNodeSpec {}

/// The agent's last report. It stays as it was while the node cannot reach the API server.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct MarlineNodeStatus {
    /// The agent's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The LoadBalancer addresses that this node answers ARP and NDP for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_addresses: Vec<String>,
    /// For each of them, a number that rose when this node took it over from another.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_terms: Vec<i64>,
    /// Up to 16 of the nodes whose heartbeats this one misses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub silent_nodes: Vec<String>,
    /// This node's BGP sessions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bgp: Vec<BgpSession>,
    /// `PodNetwork`, `Services` and `LoadBalancer` say whether each part runs here, or why not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct BgpSession {
    /// The router's name.
    pub router: String,
    /// Whether routes are being announced.
    pub established: bool,
    /// How it stands, or why it is not established.
    pub message: String,
    /// The address families that it carries: `IPv4`, `IPv6`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub families: Vec<String>,
    /// The state of its BFD session, if it has one: `Up` or `Down`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bfd: Option<String>,
}
