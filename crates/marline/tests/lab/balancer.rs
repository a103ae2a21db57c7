//! Pools and addresses.

use marline_model::net::Protocol;
use serde_json::{Value, json};

use crate::support::*;

crate::tests![
    a_bad_pool_says_why_and_the_others_work,
    a_waiting_service_says_why_and_gets_the_next_free_address,
    a_pool_that_only_allocates_is_not_announced,
    nothing_is_assigned_while_metallb_runs,
];

const ASSIGNED: &str = "marline.dev/AddressAssigned";

fn from_pool(name: &str, pool: &str) -> Value {
    let spec = json!({"type": "LoadBalancer", "ipFamilyPolicy": "SingleStack", "selector": {"app": "web"}});
    merged(service(name, spec), json!({"metadata": {"annotations": {"marline.dev/pool": pool}}}))
}

fn has_event(world: &World, object: &str, text: &str) {
    becomes(true, || world.kubectl(&format!("describe {object}")).split("Events:").nth(1).unwrap().contains(text));
}

fn a_bad_pool_says_why_and_the_others_work(world: &World) {
    world.apply(&[
        pool("reversed", json!({"addresses": ["198.18.0.99-198.18.0.90"]})),
        pool("overlap", json!({"addresses": ["198.18.0.208/29"]})),
        pool("good", json!({"addresses": ["198.18.0.230"], "autoAssign": false})),
        from_pool("app", "good"),
    ]);
    let message = "spec.addresses[0] \"198.18.0.99-198.18.0.90\" ends before it starts";
    becomes(("InvalidAddresses".to_owned(), message.to_owned()), || world.condition("lbpool/reversed", "Ready"));
    becomes("Overlapping", || world.condition("lbpool/overlap", "Ready").0);
    has_event(world, "lbpool/overlap", "overlaps 198.18.0.200-198.18.0.220 of pool lan");
    let address = world.ingress("app")[0];
    assert_eq!(address.to_string(), "198.18.0.230");
    world.client.reaches(Protocol::Tcp, (address, 80));
    becomes(json!(1), || world.get("lbpool/good")["status"]["assigned"].take());

    // A typo in a pool that is in use takes nothing off the network.
    world.apply(&[pool("good", json!({"addresses": ["198.18.0.230x"]}))]);
    becomes("OutsidePool", || world.condition("service/app", ASSIGNED).0);
    world.host("router").ip("neigh flush all").unwrap();
    assert!(world.client.ask(Protocol::Tcp, (address, 80)).server().is_some());

    let both = pool("both", json!({"addresses": ["198.18.0.231"], "announce": ["Layer2", "None"]}));
    assert!(
        world
            .lab
            .kubectl(&["apply", "-f", "-"], &both.to_string())
            .unwrap_err()
            .to_string()
            .contains("None cannot be combined")
    );
    world.kubectl("delete lbpool/reversed lbpool/overlap lbpool/good service/app");
}

fn a_waiting_service_says_why_and_gets_the_next_free_address(world: &World) {
    world.apply(&[
        pool("tiny", json!({"addresses": ["198.18.0.240/32"], "autoAssign": false})),
        from_pool("first", "tiny"),
    ]);
    let address = world.ingress("first");
    world.apply(&[from_pool("second", "tiny")]);
    becomes("PoolExhausted", || world.condition("service/second", ASSIGNED).0);
    has_event(world, "service/second", "Pool tiny has no free IPv4 address");

    world.kubectl(r#"patch service/first -p {"spec":{"type":"ClusterIP"}}"#);
    assert_eq!(world.ingress("second"), address);
    becomes("", || world.condition("service/first", ASSIGNED).0);
    assert_eq!(world.get("service/first")["metadata"]["annotations"], json!({"marline.dev/pool": "tiny"}));
    world.kubectl("delete lbpool/tiny service/first service/second");
}

fn a_pool_that_only_allocates_is_not_announced(world: &World) {
    let spec = |announce| json!({"addresses": ["198.18.0.241"], "autoAssign": false, "announce": [announce]});
    world.apply(&[pool("quiet", spec("None")), from_pool("quiet", "quiet")]);
    let address = world.ingress("quiet")[0];
    world.probes[0].reaches(Protocol::Tcp, (address, 80));
    assert_eq!(world.client.ask(Protocol::Tcp, (address, 80)).server(), None);
    world.apply(&[pool("quiet", spec("Layer2"))]);
    world.client.reaches(Protocol::Tcp, (address, 80));
    world.kubectl("delete lbpool/quiet service/quiet");
}

fn nothing_is_assigned_while_metallb_runs(world: &World) {
    let labels = json!({"app": "metallb", "component": "controller"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "none"}], "nodeSelector": {"none": "none"}}});
    let (metadata, spec) = (
        json!({"name": "controller", "labels": labels}),
        json!({"selector": {"matchLabels": labels}, "template": pod}),
    );
    world.apply(&[json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})]);
    becomes("RivalActive", || world.condition("lbpool/lan", "Ready").0);
    world.apply(&[from_pool("contested", "lan")]);
    becomes("RivalActive", || world.condition("service/contested", ASSIGNED).0);
    world.kubectl("delete deployment/controller");
    assert_eq!(world.ingress("contested").len(), 1);
    world.kubectl("delete service/contested");
}
