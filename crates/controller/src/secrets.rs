//! Reading the passwords and tokens that users' objects name.

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use marline_api::SecretKey;
use marline_api::names::{BGP_SECRET, HEARTBEAT_SECRET, NAMESPACE};
use marline_client::Cluster;

/// An entry of a Secret without the line end that files leave on it, or why it cannot be had.
pub async fn read(cluster: &Cluster, place: &SecretKey, default_key: &str) -> Result<Vec<u8>, String> {
    let (namespace, name) = (place.namespace.as_deref().unwrap_or(NAMESPACE), &place.name);
    let is_name = |text: &str| {
        (1..=253).contains(&text.len())
            && !text.starts_with('.')
            && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.".contains(&it))
    };
    if !is_name(namespace) || !is_name(name) {
        return Err("The Secret's name and namespace may have only letters, digits, dashes and dots".into());
    }
    if namespace == NAMESPACE && [BGP_SECRET, HEARTBEAT_SECRET].contains(&name.as_str()) {
        return Err(format!("Secret {namespace}/{name} is Marline's own; use another"));
    }
    let (api, key) =
        (Api::<Secret>::namespaced(cluster.client.clone(), namespace), place.key.as_deref().unwrap_or(default_key));
    let secret = match tokio::time::timeout(std::time::Duration::from_secs(5), api.get(name)).await {
        Ok(Ok(secret)) => secret,
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => {
            return Err(format!("Secret {namespace}/{name} does not exist"));
        }
        Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
            return Err(format!(
                "The controller may not read Secret {namespace}/{name}; give it a Role there that allows get"
            ));
        }
        _ => return Err(format!("Secret {namespace}/{name} cannot be read just now")),
    };
    let mut value = secret.data.and_then(|mut entries| entries.remove(key)).unwrap_or_default().0;
    while value.pop_if(|last| b"\r\n".contains(last)).is_some() {}
    if value.is_empty() { Err(format!("Secret {namespace}/{name} has no entry {key:.253}")) } else { Ok(value) }
}
