use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::listed;
use crate::net::Protocol;

fn merged(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

/// A LoadBalancer with TCP port 80 on 10.96.0.1 and 203.0.113.1, and node port 30080.
fn service(spec: Value) -> Value {
    let base = json!({"type": "LoadBalancer", "clusterIPs": ["10.96.0.1"], "ports": [{"port": 80, "nodePort": 30080}]});
    let metadata = json!({"annotations": {"marline.dev/assigned-pool": "lan"}});
    json!({"metadata": metadata, "spec": merged(base, spec), "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.1"}]}}})
}

/// Endpoints are written as `number@node`, then any of `/unready`, `/draining`, `/gone`, `/zone=Z`, `/node=N`.
fn slice(service: &str, endpoints: &str) -> Value {
    let endpoint = |text: &str| {
        let mut parts = text.split('/');
        let (number, node) = parts.next().unwrap().split_once('@').unwrap();
        let mut endpoint = json!({"addresses": [format!("10.0.0.{number}")], "nodeName": node});
        for part in parts {
            match part.split_once('=').unwrap_or((part, "")) {
                ("unready", _) => endpoint["conditions"] = json!({"ready": false, "serving": false}),
                ("draining", _) => endpoint["conditions"] = json!({"ready": false, "terminating": true}),
                ("gone", _) => endpoint["conditions"] = json!({"ready": false, "serving": false, "terminating": true}),
                ("zone", name) => endpoint["hints"]["forZones"] = json!([{"name": name}]),
                (_, name) => endpoint["hints"]["forNodes"] = json!([{"name": name}]),
            }
        }
        endpoint
    };
    json!({
        "metadata": {"namespace": "ns", "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"port": 8080}],
        "endpoints": endpoints.split_whitespace().map(endpoint).collect::<Vec<_>>(),
    })
}

fn read_service(service: Value) -> Service {
    serde_json::from_value::<k8s_openapi::api::core::v1::Service>(service).unwrap().into()
}

fn read_slice(slice: Value) -> Option<Slice> {
    Slice::read(serde_json::from_value(slice).unwrap())
}

/// The index of node `a` in zone `z`.
fn empty() -> Index {
    let addresses = vec!["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()];
    let mut index = Index::default();
    index.set_place(Place {
        node: "a".into(),
        zone: Some("z".into()),
        node_port_addresses: addresses.clone(),
        addresses,
        ..Place::default()
    });
    index
}

fn index(service: Value, slices: impl IntoIterator<Item = Value>) -> Index {
    let mut index = empty();
    index.set_service("ns/web".into(), Some(read_service(service)));
    for (number, slice) in slices.into_iter().enumerate() {
        index.set_slice(format!("ns/{number}").into(), read_slice(slice));
    }
    index.take_changes();
    index
}

fn at(index: &Index, address: &str) -> Forwarding {
    index.forwarding(Frontend { address: address.parse().unwrap(), protocol: Protocol::Tcp, port: 80 }).unwrap()
}

fn numbers(backends: &[std::net::SocketAddr]) -> String {
    listed(backends.iter().map(|backend| crate::net::number(backend.ip()) & 0xff))
}

fn frontends(index: &Index) -> String {
    listed(index.frontends().collect::<BTreeSet<_>>())
}

#[test]
fn the_cluster_and_local_sets_follow_readiness_and_hints() {
    for (story, endpoints, cluster, local) in [
        ("ready ones", "1@a 2@b 3@a/unready 4@b/gone", "1, 2", "1"),
        ("draining ones only as a last resort", "1@a/draining 2@b/draining 3@a/gone", "1, 2", "1"),
        ("the two last resorts are independent", "1@a/draining 2@b", "2", "1"),
        ("zone hints, but not for the local set", "1@a/zone=y 2@b/zone=z", "2", "1"),
        ("node hints before zone hints", "1@a/zone=z/node=a 2@b/zone=z/node=b", "1", "1"),
        ("zone hints if none names the node", "1@b/zone=y/node=b 2@c/zone=z/node=c", "2", ""),
        ("no hints unless all have them", "1@a/zone=z 2@b", "1, 2", "1"),
        ("an unready endpoint needs no hint", "1@a/zone=z 2@b/zone=y 3@b/unready", "1", "1"),
        ("no hints if none names the zone", "1@a/zone=x 2@b/zone=y", "1, 2", "1"),
        ("no hints for draining ones", "1@a/draining/zone=z 2@b/draining/zone=y", "1, 2", "1"),
        ("an endpoint listed twice", "1@a/unready 1@a 1@a", "1", "1"),
    ] {
        let index = index(service(json!({"externalTrafficPolicy": "Local"})), [slice("web", endpoints)]);
        let forwarding = at(&index, "203.0.113.1");
        assert_eq!(numbers(&forwarding.backends), cluster, "{story}");
        assert_eq!(numbers(&forwarding.outside.unwrap()), local, "{story}");
    }
}

#[test]
fn the_internal_policy_concerns_the_cluster_ip_alone() {
    let index = index(service(json!({"internalTrafficPolicy": "Local"})), [slice("web", "1@b")]);
    let (internal, external) = (at(&index, "10.96.0.1"), at(&index, "203.0.113.1"));
    assert_eq!((numbers(&internal.backends).as_str(), internal.elsewhere), ("", true));
    assert_eq!((numbers(&external.backends).as_str(), external.elsewhere), ("1", false));
}

#[test]
fn slices_are_merged_and_matched_by_port_name() {
    let other_number = merged(slice("web", "1@a"), json!({"ports": [{"name": "x", "port": 1}, {"port": 9090}]}));
    let other_name = merged(slice("web", "2@a"), json!({"ports": [{"name": "x", "port": 8080}]}));
    let names = merged(slice("web", "3@a"), json!({"addressType": "FQDN"}));
    let index = index(service(json!({})), [slice("web", "1@a"), other_number, other_name, names, slice("db", "4@a")]);
    assert_eq!(listed(at(&index, "10.96.0.1").backends), "10.0.0.1:8080, 10.0.0.1:9090");
}

#[test]
fn frontends_exist_in_the_families_of_the_cluster_ips() {
    let all = "10.96.0.1:80/TCP, 192.0.2.1:30080/TCP, 198.51.100.1:80/TCP, 203.0.113.1:80/TCP";
    assert_eq!(frontends(&index(service(json!({"externalIPs": ["198.51.100.1", "fd::1"]})), [])), all);
    assert_eq!(frontends(&index(service(json!({"clusterIPs": ["None"]})), [])), "");

    let mut proxied = service(json!({"ports": [{"port": 80}]}));
    proxied["status"]["loadBalancer"]["ingress"] = json!([{"ip": "203.0.113.1", "ipMode": "Proxy"}, {"hostname": "x"}]);
    assert_eq!(frontends(&index(proxied, [])), "10.96.0.1:80/TCP");

    let mut foreign = service(json!({}));
    foreign["metadata"]["labels"] = json!({"service.kubernetes.io/service-proxy-name": ""});
    assert_eq!(frontends(&index(foreign, [])), "");
}

#[test]
fn source_ranges_guard_only_the_load_balancer_address() {
    let ranges = |ranges: Value| index(service(json!({"loadBalancerSourceRanges": ranges})), []);
    let index = ranges(json!([" 10.1.0.0/16 ", "10.1.2.3/24", "fd::/64"]));
    assert_eq!(listed(at(&index, "203.0.113.1").sources), "10.1.0.0/16");
    assert_eq!(at(&index, "10.96.0.1").sources, []);
    assert_eq!(listed(at(&ranges(json!(["192.0.2.0/24"])), "203.0.113.1").sources), "192.0.2.0/24, 203.0.113.1/32");
}

#[test]
fn an_external_ip_gets_a_frontend_only_when_its_owner_is_gone() {
    let mut index = index(service(json!({})), [slice("web", "1@a"), slice("thief", "2@a")]);
    let thief = service(json!({"type": "ClusterIP", "clusterIPs": ["10.96.0.2"], "externalIPs": ["10.96.0.1"]}));
    index.set_service("ns/thief".into(), Some(read_service(thief)));
    index.take_changes();
    assert_eq!(numbers(&at(&index, "10.96.0.1").backends), "1");
    index.set_service("ns/web".into(), None);
    index.take_changes();
    assert_eq!(numbers(&at(&index, "10.96.0.1").backends), "2");
}

#[test]
fn a_local_service_is_announced_from_ready_nodes_before_draining_ones() {
    for (endpoints, nodes) in [("1@a/draining 2@b", Some("b")), ("1@a/draining 2@b/unready", Some("a")), ("", None)] {
        let index = index(service(json!({"externalTrafficPolicy": "Local"})), [slice("web", endpoints)]);
        let expected = nodes.map_or(Served::Nowhere, |node| Served::On([node.into()].into()));
        assert_eq!(index.balanced("ns/web").unwrap().served, [expected, Served::Nowhere]);
    }
}

#[test]
fn the_health_check_counts_ready_local_endpoints_only() {
    let spec = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    let index = index(service(spec), [slice("web", "1@a 2@a 3@a/draining 4@b"), slice("web", "1@a")]);
    assert_eq!(
        index.health_checks("ns/web"),
        [HealthCheck { address: "192.0.2.1:31000".parse().unwrap(), endpoints: 2 }]
    );
}

#[test]
fn a_flow_may_stay_with_any_serving_endpoint() {
    let index =
        index(service(json!({"internalTrafficPolicy": "Local"})), [slice("web", "1@a 2@b 3@b/draining 4@a/unready")]);
    let frontend = Frontend { address: "10.96.0.1".parse().unwrap(), protocol: Protocol::Tcp, port: 80 };
    let serving = index.serving(frontend);
    for (replier, stale, stale_when_deleted) in [
        ("10.0.0.2:8080", false, true),
        ("10.0.0.3:8080", false, true),
        ("10.0.0.4:8080", true, true),
        ("10.0.0.1:9090", true, true),
        ("10.96.0.1:80", true, false),
    ] {
        let is_stale = |serving| crate::services::is_stale(frontend, serving, replier.parse().unwrap());
        assert_eq!((is_stale(serving.as_deref()), is_stale(None)), (stale, stale_when_deleted), "{replier}");
    }
}

#[test]
fn setting_the_same_objects_again_changes_nothing() {
    let mut index = index(service(json!({})), [slice("web", "1@a")]);
    index.set_service("ns/web".into(), Some(read_service(service(json!({})))));
    index.set_slice("ns/0".into(), read_slice(slice("web", "1@a")));
    assert_eq!(index.take_changes().frontends, []);
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn the_changes_add_up_to_a_fresh_start(steps in prop::collection::vec((0..4u8, 0..3u8, 0..3u8, 0..4u8), 0..40)) {
        let (mut index, mut applied) = (empty(), BTreeMap::new());
        let (mut services, mut slices) = (BTreeMap::new(), BTreeMap::new());
        for (action, name, a, b) in steps {
            let name = Name::from(format!("ns/{name}"));
            if action < 2 {
                let policy = ["Local", "Cluster"][usize::from(b % 2)];
                let spec = json!({"clusterIPs": [format!("10.96.0.{a}")], "externalTrafficPolicy": policy});
                let value = (action == 0).then(|| read_service(service(spec)));
                services.insert(name.clone(), value.clone());
                index.set_service(name, value);
            } else {
                let value = read_slice(slice(&a.to_string(), &format!("{b}@a {a}@b"))).filter(|_| action == 2);
                slices.insert(name.clone(), value.clone());
                index.set_slice(name, value);
            }
            if b > 0 {
                applied.extend(index.take_changes().frontends.into_iter().map(|it| (it, index.forwarding(it))));
            }
        }
        applied.extend(index.take_changes().frontends.into_iter().map(|it| (it, index.forwarding(it))));
        applied.retain(|_, forwarding| forwarding.is_some());

        let mut fresh = empty();
        slices.into_iter().for_each(|(name, slice)| _ = fresh.set_slice(name, slice));
        services.into_iter().for_each(|(name, service)| fresh.set_service(name, service));
        fresh.take_changes();
        prop_assert_eq!(applied, fresh.frontends().map(|it| (it, fresh.forwarding(it))).collect::<BTreeMap<_, _>>());
        prop_assert_eq!(index.entries.len(), fresh.entries.len());
    }
}
