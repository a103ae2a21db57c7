use proptest::prelude::*;

use super::super::pool::tests::pools;
use super::*;

fn allocator(rows: &[(&str, &str)]) -> Allocator {
    Allocator { pools: pools(rows), ..Allocator::default() }
}

fn v4() -> Request {
    Request { ours: true, families: vec![Family::V4], needs_all: true, ..Request::default() }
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

/// Replaces a Service's spec, writes the decision to its status, and returns the addresses and the reason.
fn apply(allocator: &mut Allocator, name: &str, request: Request) -> String {
    let name = Name::from(name);
    let old = allocator.services.get(&name).map(|entry| entry.request.clone()).unwrap_or_default();
    let request = Request { version: old.version + "x", current: old.current, served: old.served, ..request };
    allocator.observe(&name, Some(request.clone()));
    let Decision { assignments, verdict } = allocator.decide(&name).unwrap();
    let outcome = format!("[{}] {}", listed(assignments.iter().map(|it| it.address)), verdict.reason);
    let (version, served) = (request.version.clone() + "x", !assignments.is_empty());
    allocator.observe(&name, Some(Request { version, served, current: assignments, ..request }));
    outcome
}

#[test]
fn addresses_are_given_in_order_until_none_is_left() {
    let allocator = &mut allocator(&[("lan", "192.0.2.1-192.0.2.3")]);
    allocator.reserve([("192.0.2.2".parse().unwrap(), "node1".into())].into());
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] Assigned");
    assert_eq!(apply(allocator, "b", v4()), "[192.0.2.3] Assigned");
    assert_eq!(apply(allocator, "c", v4()), "[] PoolExhausted");
    assert_eq!(allocator.usage(allocator.pools.get("lan").unwrap().1), (2, 0));
    assert!(allocator.observe(&"a".into(), None));
    assert_eq!(apply(allocator, "c", v4()), "[192.0.2.1] Assigned");
}

#[test]
fn each_wish_that_cannot_be_met_has_its_own_reason() {
    let allocator = &mut allocator(&[("lan", "192.0.2.1"), ("manual", "192.0.2.9"), ("bad", "x")]);
    assert_eq!(apply(allocator, "a", asking("192.0.2.1")), "[192.0.2.1] Assigned");
    assert_eq!(apply(allocator, "b", asking("192.0.2.1")), "[] AddressTaken");
    assert_eq!(apply(allocator, "b", asking("192.0.2.5")), "[] AddressNotInPool");
    assert_eq!(apply(allocator, "b", from("typo")), "[] PoolNotFound");
    assert_eq!(apply(allocator, "b", from("bad")), "[] PoolNotReady");
    assert_eq!(apply(allocator, "b", v4()), "[] PoolExhausted");
    assert_eq!(apply(allocator, "b", Request { families: vec![Family::V6], ..v4() }), "[] NoPool");
    assert_eq!(apply(allocator, "b", from("manual")), "[192.0.2.9] Assigned");
}

#[test]
fn dual_stack_policies_decide_what_happens_when_a_family_is_missing() {
    let allocator = &mut allocator(&[("a", "192.0.2.0/24")]);
    assert_eq!(apply(allocator, "require", dual(true)), "[] NoPool");
    assert_eq!(apply(allocator, "prefer", dual(false)), "[192.0.2.0] Assigned");
    allocator.set_pools(pools(&[("a", "192.0.2.0/24"), ("b", "198.51.100.0/24 2001:db8::/64")]));
    assert_eq!(apply(allocator, "require", dual(true)), "[198.51.100.0, 2001:db8::] Assigned");
    assert_eq!(apply(allocator, "prefer", dual(false)), "[192.0.2.0, 2001:db8::1] Assigned");
    assert_eq!(apply(allocator, "prefer", v4()), "[192.0.2.0] Assigned");
}

#[test]
fn only_a_request_renumbers_a_service() {
    let allocator = &mut allocator(&[("lan", "192.0.2.1")]);
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] Assigned");
    allocator.set_pools(pools(&[("lan", "192.0.2.7-192.0.2.8")]));
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] OutsidePool");
    assert_eq!(apply(allocator, "a", asking("192.0.2.99")), "[192.0.2.1] AddressNotInPool");
    allocator.set_pools(pools(&[("other", "192.0.2.7-192.0.2.8")]));
    assert_eq!(apply(allocator, "a", v4()), "[192.0.2.1] PoolDeleted");
    assert_eq!(apply(allocator, "a", asking("192.0.2.8")), "[192.0.2.8] Assigned");
}

#[test]
fn addresses_in_a_status_are_adopted_inside_pools_and_left_alone_outside() {
    let allocator = &mut allocator(&[("lan", "192.0.2.1-192.0.2.3")]);
    for (name, address, ours) in
        [("in", "192.0.2.2", true), ("out", "203.0.113.1", true), ("class", "192.0.2.1", false)]
    {
        let current = vec![Assignment { address: address.parse().unwrap(), pool: None }];
        allocator.observe(&name.into(), Some(Request { ours, current, served: true, ..v4() }));
    }
    assert_eq!(allocator.decide(&"out".into()), None);
    assert_eq!(allocator.decide(&"class".into()), None);
    assert_eq!(apply(allocator, "new", v4()), "[192.0.2.3] Assigned");
    assert_eq!(apply(allocator, "in", v4()), "[192.0.2.2] Assigned");
}

proptest! {
    #![proptest_config(crate::seeded())]
    /// Writes arrive late or never, the watch lags, pools change and the controller restarts.
    #[test]
    fn no_address_is_given_twice_or_taken_away(steps in prop::collection::vec((0..9u8, 0..4u8), 0..200)) {
        let ranges = ["192.0.2.1-192.0.2.3", "192.0.2.2-192.0.2.4", "192.0.2.4", "nonsense"];
        let mut allocator = allocator(&[("lan", ranges[0])]);
        let mut server: BTreeMap<Name, Request> = BTreeMap::new();
        let mut writes: Vec<(Name, String, Vec<Assignment>)> = Vec::new();
        for (step, (action, choice)) in steps.into_iter().enumerate() {
            let (name, version) = (Name::from(choice.to_string()), step.to_string());
            match action {
                0 => server.entry(name).or_insert_with(v4).version = version,
                1 => drop(server.remove(&name)),
                2 | 3 => _ = allocator.observe(&name, server.get(&name).cloned()),
                4 | 5 => if let Some(decision) = allocator.decide(&name) {
                    writes.push((name.clone(), allocator.services[&name].request.version.clone(), decision.assignments));
                },
                6 if !writes.is_empty() => {
                    let (name, based_on, current) = writes.remove(usize::from(choice) % writes.len());
                    if let Some(service) = server.get_mut(&name).filter(|service| service.version == based_on) {
                        prop_assert!(service.current.iter().all(|it| current.contains(it)));
                        *service = Request { version, served: !current.is_empty(), current, ..v4() };
                    }
                }
                7 => allocator.set_pools(pools(&[("lan", ranges[usize::from(choice)])])),
                8 if choice == 0 => {
                    writes.clear();
                    allocator = Allocator { pools: allocator.pools, ..Allocator::default() };
                    server.iter().for_each(|(name, request)| _ = allocator.observe(name, Some(request.clone())));
                }
                _ => {}
            }
            let given: Vec<_> = server.values().flat_map(|it| &it.current).map(|it| it.address).collect();
            prop_assert_eq!(given.len(), given.iter().collect::<BTreeSet<_>>().len());
        }
    }
}
