use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::listed;
use crate::net::Protocol;
use crate::testing::{nodes, pools};

const EVERYWHERE: [Served; 2] = [Served::Everywhere, Served::Everywhere];

fn range(addresses: &str) -> Value {
    json!({"addresses": addresses.split(' ').collect::<Vec<_>>()})
}

fn set_pools(allocator: &mut Allocator, specs: Value) {
    let namespaces = [("shop".into(), "tier=gold".into()), ("default".into(), "".into())].into();
    allocator.configure(&ClusterNetworkSpec::default(), &pools(specs), &allocator.nodes.clone(), &Arc::new(namespaces));
}

fn set_nodes(allocator: &mut Allocator, nodes: Nodes) {
    allocator.configure(
        &ClusterNetworkSpec::default(),
        &allocator.pools.clone(),
        &Arc::new(nodes),
        &allocator.namespaces.clone(),
    );
}

fn allocator(specs: Value) -> Allocator {
    let mut allocator = Allocator::default();
    set_nodes(&mut allocator, nodes(&["", ""]));
    set_pools(&mut allocator, specs);
    allocator
}

fn v4() -> Request {
    Request { balancer: true, families: vec![Family::V4], needs_all: true, ..Request::default() }
}

fn dual(needs_all: bool) -> Request {
    Request { families: Family::BOTH.into(), needs_all, ..v4() }
}

fn asking(address: &str) -> Request {
    Request { addresses: vec![address.parse().unwrap()], ..v4() }
}

fn from(pool: &str) -> Request {
    Request { pool: Some(pool.into()), ..v4() }
}

fn on(protocol: Protocol, port: u16) -> Request {
    Request { ports: vec![(protocol, port)], ..v4() }
}

fn sharing(key: &str, port: u16) -> Request {
    Request { sharing_key: Some(key.into()), ..on(Protocol::Tcp, port) }
}

fn written(request: Request, decision: &Decision) -> Request {
    let pools: Vec<_> = decision.pools.iter().flat_map(|it| it.split(',')).map(str::to_owned).collect();
    let assignment = |(at, address): (usize, &IpAddr)| Assignment {
        address: *address,
        pool: pools.get(at).or(pools.first()).cloned(),
    };
    let current: Vec<_> = decision.addresses.iter().enumerate().map(assignment).collect();
    Request {
        version: request.version + "x",
        served: !current.is_empty(),
        current,
        origin: pools.first().cloned(),
        ..request
    }
}

/// Replaces a Service's spec, and writes the decision to its status.
fn decide(allocator: &mut Allocator, name: &str, request: Request, served: &[Served; 2]) -> Decision {
    let name = Name::from(name);
    let old = allocator.services.get(&name).map(|entry| entry.request.clone()).unwrap_or_default();
    let request =
        Request { version: old.version + "x", current: old.current, served: old.served, origin: old.origin, ..request };
    allocator.observe(&name, Some(request.clone()));
    let decision = allocator.decide(&name, served).unwrap();
    allocator.observe(&name, Some(written(request, &decision)));
    decision
}

fn outcome(decision: Decision) -> String {
    format!("[{}] {}", listed(decision.addresses), decision.verdict.reason)
}

fn apply(allocator: &mut Allocator, name: &str, request: Request) -> String {
    outcome(decide(allocator, name, request, &EVERYWHERE))
}

fn found_with(allocator: &mut Allocator, name: &str, address: &str, request: Request) {
    let current = vec![Assignment { address: address.parse().unwrap(), pool: None }];
    allocator.observe(&name.into(), Some(Request { current, served: true, ..request }));
}

#[test]
fn addresses_are_given_in_order_until_none_is_left() {
    let allocator = &mut allocator(json!({"lan": range("198.18.0.10-198.18.0.13")}));
    assert_eq!(apply(allocator, "a", v4()), "[198.18.0.10] Assigned");
    assert_eq!(apply(allocator, "b", v4()), "[198.18.0.13] Assigned");
    assert_eq!(apply(allocator, "c", v4()), "[] PoolExhausted");
    assert_eq!(allocator.usage(allocator.pools.get("lan").unwrap().1, Family::V4), Usage { assigned: 2, available: 0 });
    allocator.take_stale().iter().for_each(|name| _ = allocator.decide(name, &EVERYWHERE));
    allocator.observe(&"a".into(), None);
    assert_eq!(listed(allocator.take_stale()), "c");
    assert_eq!(apply(allocator, "c", v4()), "[198.18.0.10] Assigned");
}

#[test]
fn each_wish_that_cannot_be_met_has_its_own_reason() {
    let allocator = &mut allocator(json!({
        "lan": range("192.0.2.1"),
        "manual": {"addresses": ["192.0.2.255-192.0.3.1"], "autoAssign": false, "avoidBuggyIPs": true},
        "closed": {"addresses": ["192.0.2.7"], "namespaces": ["shop"]},
        "bad": range("x"),
    }));
    assert_eq!(apply(allocator, "a", asking("192.0.2.1")), "[192.0.2.1] Assigned");
    assert_eq!(apply(allocator, "b", asking("192.0.2.1")), "[] AddressTaken");
    assert_eq!(apply(allocator, "b", asking("192.0.2.5")), "[] AddressNotInPool");
    assert_eq!(apply(allocator, "b", asking("192.0.2.255")), "[] AddressNotInPool");
    assert_eq!(apply(allocator, "b", asking("192.0.2.7")), "[] PoolNotAllowed");
    assert_eq!(apply(allocator, "b", from("closed")), "[] PoolNotAllowed");
    assert_eq!(apply(allocator, "b", from("typo")), "[] PoolNotFound");
    assert_eq!(apply(allocator, "b", from("bad")), "[] PoolNotReady");
    assert_eq!(apply(allocator, "b", v4()), "[] PoolExhausted");
    assert_eq!(apply(allocator, "b", Request { families: vec![Family::V6], ..v4() }), "[] NoPool");
    assert_eq!(apply(allocator, "b", from("manual")), "[192.0.3.1] Assigned");
    assert_eq!(
        allocator.usage(allocator.pools.get("manual").unwrap().1, Family::V4),
        Usage { assigned: 1, available: 0 }
    );
}

#[test]
fn pools_are_tried_by_priority_then_the_particular_before_the_general_then_nodes() {
    let allocator = &mut allocator(json!({
        "a-nodes": {"nodeAddresses": {}},
        "b-general": range("192.0.2.4"),
        "c-named": {"addresses": ["192.0.2.3"], "namespaces": ["shop"]},
        "d-second": {"addresses": ["192.0.2.2"], "priority": 20, "namespaceSelectors": [{"matchLabels": {"tier": "gold"}}]},
        "e-first": {"addresses": ["192.0.2.1"], "priority": 10, "serviceSelectors": [{"matchLabels": {"app": "web"}}]},
    }));
    assert_eq!(apply(allocator, "default/0", v4()), "[192.0.2.4] Assigned");
    allocator.observe(&"default/0".into(), None);
    let given =
        [1, 2, 3, 4, 5].map(|it| apply(allocator, &format!("shop/{it}"), Request { labels: "app=web".into(), ..v4() }));
    let expected = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4", "198.18.0.11, 198.18.0.12"];
    assert_eq!(given, expected.map(|it| format!("[{it}] Assigned")));
}

#[test]
fn services_share_an_address_only_with_the_same_key_other_ports_and_a_common_holder() {
    let allocator = &mut allocator(json!({"lan": range("192.0.2.0/24")}));
    assert_eq!(apply(allocator, "a", sharing("k", 80)), "[192.0.2.0] Assigned");
    assert_eq!(apply(allocator, "b", sharing("k", 81)), "[192.0.2.0] Assigned");
    assert_eq!(apply(allocator, "c", sharing("k", 80)), "[192.0.2.1] Assigned");
    let insisting = |request| Request { addresses: asking("192.0.2.0").addresses, ..request };
    for (request, why) in [
        (sharing("other", 82), "Service a, which has not the same sharing key"),
        (sharing("k", 81), "Service b, which has TCP port 81 too"),
        (Request { local: true, selector: "app=x".into(), ..sharing("k", 82) }, "Service a, which selects other pods"),
    ] {
        let message = decide(allocator, "d", insisting(request), &EVERYWHERE).verdict.message;
        assert!(message.contains(why), "{message}");
    }
    assert_eq!(apply(allocator, "d", insisting(Request { local: true, ..sharing("k", 82) })), "[192.0.2.0] Assigned");
    assert_eq!(apply(allocator, "b", sharing("k", 80)), "[192.0.2.0] AddressConflict");
    assert_eq!(apply(allocator, "a", sharing("k", 80)), "[192.0.2.0] Assigned");
}

#[test]
fn dual_stack_policies_decide_what_happens_when_a_family_is_missing() {
    let allocator = &mut allocator(json!({"a": range("192.0.2.0/24")}));
    assert_eq!(apply(allocator, "require", dual(true)), "[] NoPool");
    assert_eq!(apply(allocator, "prefer", dual(false)), "[192.0.2.0] Assigned");
    set_pools(allocator, json!({"a": range("192.0.2.0/24"), "b": range("198.51.100.0/24 2001:db8::/64")}));
    assert_eq!(apply(allocator, "require", dual(true)), "[198.51.100.0, 2001:db8::] Assigned");
    assert_eq!(apply(allocator, "prefer", dual(false)), "[192.0.2.0, 2001:db8::1] Assigned");
    assert_eq!(apply(allocator, "prefer", v4()), "[192.0.2.0] Assigned");
    assert_eq!(
        allocator.usage(allocator.pools.get("b").unwrap().1, Family::V6),
        Usage { assigned: 1, available: i64::MAX }
    );
}

#[test]
fn only_a_request_renumbers_a_service() {
    let allocator = &mut allocator(json!({"lan": range("192.0.2.1")}));
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] Assigned");
    set_pools(allocator, json!({"lan": range("192.0.2.7-192.0.2.8")}));
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] OutsidePool");
    assert_eq!(apply(allocator, "a", asking("192.0.2.99")), "[192.0.2.1] AddressNotInPool");
    set_pools(allocator, json!({"other": range("192.0.2.7-192.0.2.8"), "nodes": {"nodeAddresses": {}, "priority": 1}}));
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] PoolDeleted");
    assert_eq!(apply(allocator, "a", asking("192.0.2.8")), "[192.0.2.8] Assigned");
    assert_eq!(apply(allocator, "a", from("nodes")), "[198.18.0.11, 198.18.0.12] Assigned");
    assert_eq!(apply(allocator, "a", from("typo")), "[198.18.0.11, 198.18.0.12] PoolNotFound");
    assert_eq!(apply(allocator, "a", asking("198.18.0.12")), "[198.18.0.12] Assigned");
    set_pools(allocator, json!({"other": range("192.0.2.7-192.0.2.8")}));
    assert_eq!(apply(allocator, "a", v4()), "[198.18.0.12] PoolDeleted");
    assert_eq!(apply(allocator, "a", from("other")), "[192.0.2.7] Assigned");
}

#[test]
fn no_edit_of_pools_or_nodes_moves_a_service_to_another_pool() {
    let with = |lan: &str, other: &str, nodes: Value| json!({"lan": range(lan), "other": range(other), "nodes": {"nodeAddresses": nodes}});
    let allocator = &mut allocator(with("198.18.0.13-198.18.0.15", "192.0.2.1", json!({})));
    let services = [("named", from("lan")), ("plain", v4()), ("asking", asking("198.18.0.15"))];
    let all = |allocator: &mut Allocator| {
        services.clone().map(|(name, request)| decide(allocator, name, request, &EVERYWHERE).addresses)
    };
    let before = all(allocator);
    set_pools(allocator, with("192.0.2.1", "198.18.0.13-198.18.0.15", json!({})));
    assert_eq!([all(allocator), all(allocator)], [before.clone(), before.clone()]);
    set_nodes(allocator, nodes(&[""; 5]));
    assert_eq!(all(allocator), before);

    set_nodes(allocator, nodes(&[""]));
    found_with(allocator, "k3s", "198.18.0.11", v4());
    let invalid = json!({"nodeSelectors": [{"matchExpressions": [{"key": "edge", "operator": "Is"}]}]});
    for (nodes, expected) in
        [(json!({}), "[198.18.0.11] Assigned"), (invalid, "[] NoNodes"), (json!({}), "[198.18.0.11] Assigned")]
    {
        set_pools(allocator, with("192.0.2.1", "192.0.2.2", nodes));
        assert_eq!([apply(allocator, "k3s", v4()), apply(allocator, "k3s", v4())], [expected; 2]);
    }
}

#[test]
fn addresses_in_a_status_are_adopted_inside_pools_and_left_alone_outside() {
    let allocator = &mut allocator(json!({"lan": range("192.0.2.1-192.0.2.3")}));
    found_with(allocator, "in", "192.0.2.2", v4());
    found_with(allocator, "out", "203.0.113.1", v4());
    found_with(allocator, "class", "192.0.2.1", Request { class: Some("other".into()), ..v4() });
    found_with(allocator, "k3s", "198.18.0.11", v4());
    for name in ["out", "class", "k3s"] {
        assert_eq!(allocator.decide(&name.into(), &EVERYWHERE), None);
    }
    assert_eq!(apply(allocator, "new", v4()), "[192.0.2.3] Assigned");
    assert_eq!(apply(allocator, "in", v4()), "[192.0.2.2] Assigned");
    set_pools(allocator, json!({"lan": range("192.0.2.1-192.0.2.9"), "nodes": {"nodeAddresses": {}}}));
    assert_eq!(apply(allocator, "k3s", v4()), "[198.18.0.11, 198.18.0.12] Assigned");
}

#[test]
fn a_nodes_port_stays_with_the_service_that_has_it_even_while_that_has_no_endpoint() {
    let allocator = &mut allocator(json!({"nodes": {"nodeAddresses": {}}}));
    let (both, local) =
        ("[198.18.0.11, 198.18.0.12] Assigned", Request { local: true, created: 9, ..on(Protocol::Tcp, 443) });
    let on_b = Served::On(["b".into()].into());
    assert_eq!(outcome(decide(allocator, "holder", local.clone(), &[on_b.clone(), on_b])), "[198.18.0.12] Assigned");
    assert_eq!(outcome(decide(allocator, "holder", local, &Default::default())), "[] NoEndpoints");
    let refused = decide(allocator, "older", on(Protocol::Tcp, 443), &EVERYWHERE).verdict;
    assert_eq!(
        refused.message,
        "On the nodes of pool nodes, TCP port 443 belongs to Service holder. Use another port or pool"
    );
    assert_eq!(apply(allocator, "udp", on(Protocol::Udp, 443)), both);
    allocator.take_stale().iter().for_each(|name| _ = allocator.decide(name, &EVERYWHERE));
    allocator.take_stale();
    allocator.observe(&"holder".into(), None);
    assert!(allocator.take_stale().contains(&"older".into()));
    assert_eq!(apply(allocator, "older", on(Protocol::Tcp, 443)), both);
}

#[test]
fn nodes_are_chosen_and_listed_as_servicelb_does() {
    let labels = |text: &str| {
        text.replace("enablelb", "svccontroller.k3s.cattle.io/enablelb")
            .replace("lbpool", "svccontroller.k3s.cattle.io/lbpool")
    };
    for (node_labels, service_labels, expected) in [
        (["", "lbpool=x"], "lbpool=y", "[198.18.0.11, 198.18.0.12] Assigned"),
        (["enablelb=false", ""], "", "[] NoNodes"),
        (["enablelb=true", "lbpool=x"], "", "[198.18.0.11] Assigned"),
        (["enablelb=true", "enablelb=true lbpool=x"], "lbpool=x", "[198.18.0.12] Assigned"),
        (["enablelb=true", "enablelb=true lbpool=x"], "", "[198.18.0.11, 198.18.0.12] Assigned"),
        (
            ["marline.dev/load-balancer=disabled", "node.kubernetes.io/exclude-from-external-load-balancers="],
            "",
            "[198.18.0.12] Assigned",
        ),
    ] {
        let allocator = &mut allocator(json!({"nodes": {"nodeAddresses": {}}}));
        set_nodes(allocator, nodes(&node_labels.map(labels).each_ref().map(String::as_str)));
        assert_eq!(
            apply(allocator, "a", Request { labels: labels(service_labels).as_str().into(), ..v4() }),
            expected,
            "{node_labels:?}"
        );
    }

    let (allocator, mut nodes) = (&mut allocator(json!({"nodes": {"nodeAddresses": {}}})), nodes(&["", "", "", ""]));
    for (node, external) in [("a", "203.0.113.9"), ("b", "203.0.113.10"), ("c", "203.0.113.11")] {
        let node = nodes.get_mut(node).unwrap();
        node.addresses.extend(["2001:db8::1", external].map(|it| it.parse::<IpAddr>().unwrap()));
        (node.external, node.ready) = (1, external != "203.0.113.11");
    }
    set_nodes(allocator, nodes);
    assert_eq!(apply(allocator, "a", dual(false)), "[203.0.113.10, 203.0.113.9] Assigned");
}

proptest! {
    #![proptest_config(crate::seeded())]
    /// Writes arrive late or never, the watch lags, pools change and the controller restarts.
    #[test]
    fn no_address_is_given_twice_or_taken_away(steps in prop::collection::vec((0..9u8, 0..6u8), 0..300)) {
        let ranges = ["192.0.2.1-192.0.2.3", "192.0.2.2-192.0.2.4", "192.0.2.4", "nonsense"];
        let wish = |choice: u8| match choice {
            0 | 1 => sharing("k", 80),
            2 => sharing("k", 81),
            3 => asking("192.0.2.2"),
            _ => v4(),
        };
        let mut allocator = allocator(json!({"lan": range(ranges[0])}));
        let mut server: BTreeMap<Name, Request> = BTreeMap::new();
        let mut writes: Vec<(Name, String, Decision)> = Vec::new();
        for (step, (action, choice)) in steps.into_iter().enumerate() {
            let (name, version) = (Name::from(choice.to_string()), step.to_string());
            match action {
                0 => server.entry(name).or_insert_with(|| wish(choice)).version = version,
                1 => drop(server.remove(&name)),
                2 | 3 => allocator.observe(&name, server.get(&name).cloned()),
                4 | 5 => if let Some(decision) = allocator.decide(&name, &EVERYWHERE) {
                    writes.push((name.clone(), allocator.services[&name].request.version.clone(), decision));
                },
                6 if !writes.is_empty() => {
                    let (name, based_on, decision) = writes.remove(usize::from(choice) % writes.len());
                    if let Some(service) = server.get_mut(&name).filter(|service| service.version == based_on) {
                        prop_assert!(service.current.iter().all(|it| decision.addresses.contains(&it.address)));
                        *service = Request { version, ..written(service.clone(), &decision) };
                    }
                }
                7 => set_pools(&mut allocator, json!({"lan": range(ranges[usize::from(choice) % 4])})),
                8 if choice == 0 => {
                    writes.clear();
                    allocator = Allocator { pools: allocator.pools, ..Allocator::default() };
                    server.iter().for_each(|(name, request)| allocator.observe(name, Some(request.clone())));
                }
                _ => {}
            }
            for ((a, first), (b, second)) in server.iter().flat_map(|first| server.iter().map(move |second| (first, second))) {
                let common = first.current.iter().any(|it| second.current.iter().any(|other| other.address == it.address));
                let may_share = first.sharing_key.is_some() && second.sharing_key.is_some() && first.ports != second.ports;
                prop_assert!(a == b || !common || may_share);
            }
        }
    }
}
