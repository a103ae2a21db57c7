//! The agent's Prometheus metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// From a quarter of a second on, these are among kube-proxy's.
const SECONDS: [f64; 16] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

pub struct Metrics {
    registry: Registry,
    pub programming: Histogram,
    pub rule_changes: Counter,
    pub forgotten_flows: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let (mut registry, programming) = (Registry::default(), Histogram::new(SECONDS));
        let [rule_changes, forgotten_flows] = [Counter::default(), Counter::default()];
        // This keeps kube-proxy's name, so that its dashboards and alerts go on working.
        let help = "The time from a change of a pod or Service until this node's rules reflect it";
        registry.register("kubeproxy_network_programming_duration_seconds", help, programming.clone());
        registry.register(
            "marline_services_rule_changes",
            "Elements, sets and chains written or deleted",
            rule_changes.clone(),
        );
        registry.register(
            "marline_services_forgotten_flows",
            "Stale UDP flows deleted from conntrack",
            forgotten_flows.clone(),
        );
        Self { registry, programming, rule_changes, forgotten_flows }
    }

    pub fn text(&self) -> Option<String> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok().map(|()| text)
    }
}
