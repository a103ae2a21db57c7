//! What the agents and the controller may do.

use marline_api::names::{CONTROLLER_LEASE, HEARTBEAT_SECRET, NAMESPACE};
use serde_json::{Value, json};

use super::{AGENT, CONTROLLER, object};

const RBAC: &str = "rbac.authorization.k8s.io";
const READ: [&str; 2] = ["list", "watch"];
/// An agent that runs as a host service has a certificate in this group, for the user `marline:agent:NODE`.
const AGENTS_GROUP: &str = "marline:agents";
const CONTROLLERS_GROUP: &str = "marline:controllers";

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

fn only(name: &str, mut rule: Value) -> Value {
    rule["resourceNames"] = json!([name]);
    rule
}

/// A service account, and its roles in the cluster and in Marline's namespace, which `group` has too.
fn identity(name: &str, group: &str, cluster_rules: &[Value], namespace_rules: &[Value]) -> Vec<Value> {
    let subjects = json!([{"kind": "ServiceAccount", "name": name, "namespace": NAMESPACE}, {"apiGroup": RBAC, "kind": "Group", "name": group}]);
    let (version, mut objects) = (format!("{RBAC}/v1"), vec![object("v1", "ServiceAccount", name, true, json!({}))]);
    for (kind, namespaced, rules) in [("ClusterRole", false, cluster_rules), ("Role", true, namespace_rules)] {
        objects.push(object(&version, kind, name, namespaced, json!({"rules": rules})));
        let binding = json!({"roleRef": {"apiGroup": RBAC, "kind": kind, "name": name}, "subjects": subjects});
        objects.push(object(&version, &format!("{kind}Binding"), name, namespaced, binding));
    }
    objects
}

pub fn objects() -> Vec<Value> {
    let state = [
        rule("", &["nodes", "services"], &READ),
        rule("marline.dev", &["clusternetworks", "loadbalancerpools", "marlinenodes"], &READ),
    ];
    let key = only(HEARTBEAT_SECRET, rule("", &["secrets"], &READ));
    let agent = [
        rule("networking.k8s.io", &["servicecidrs"], &READ),
        rule("discovery.k8s.io", &["endpointslices"], &READ),
        rule("marline.dev", &["marlinenodes"], &["create", "patch"]),
        rule("marline.dev", &["marlinenodes/status"], &["patch"]),
    ];
    let controller = [
        rule("", &["services/status"], &["patch"]),
        rule("marline.dev", &["loadbalancerpools/status"], &["patch"]),
        // To notice MetalLB's controller.
        rule("apps", &["deployments"], &READ),
        rule("events.k8s.io", &["events"], &["create", "patch"]),
    ];
    // RBAC cannot limit `create` to a name.
    let controller_here = [
        key.clone(),
        rule("", &["secrets"], &["create"]),
        only(CONTROLLER_LEASE, rule("coordination.k8s.io", &["leases"], &["get", "update"])),
        rule("coordination.k8s.io", &["leases"], &["create"]),
    ];
    let agent = identity(AGENT, AGENTS_GROUP, &[&state[..], &agent].concat(), &[key]);
    let controller = identity(CONTROLLER, CONTROLLERS_GROUP, &[&state[..], &controller].concat(), &controller_here);
    [agent, controller, own_node_policy()].concat()
}

/// RBAC cannot say "its own node". A token names the node of the pod that it was made for.
fn own_node_policy() -> Vec<Value> {
    let (version, name) = ("admissionregistration.k8s.io/v1", "marline-agent-own-node");
    let is_agent = format!(
        "request.userInfo.username == 'system:serviceaccount:{NAMESPACE}:{AGENT}' || '{AGENTS_GROUP}' in request.userInfo.groups"
    );
    let is_own = "request.userInfo.username == 'marline:agent:' + object.metadata.name || \
                  object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])";
    let resources = json!({
        "apiGroups": ["marline.dev"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["marlinenodes", "marlinenodes/status"],
    });
    let spec = json!({
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [resources]},
        "matchConditions": [{"name": "is-agent", "expression": is_agent}],
        "validations": [{"expression": is_own, "message": "an agent may write only the MarlineNode of the node that its credentials name"}],
    });
    vec![
        object(version, "ValidatingAdmissionPolicy", name, false, json!({"spec": spec})),
        object(
            version,
            "ValidatingAdmissionPolicyBinding",
            name,
            false,
            json!({"spec": {"policyName": name, "validationActions": ["Deny"]}}),
        ),
    ]
}
