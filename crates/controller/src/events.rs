//! Events, which `kubectl describe` shows.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use marline_api::condition::Verdict;
use marline_client::Cluster;

/// The API's limit on an Event's text, in bytes.
const MAX_NOTE: usize = 1024;

pub struct Events {
    cluster: Cluster,
    recorder: Recorder,
}

impl Events {
    pub fn new(cluster: &Cluster, identity: &str) -> Self {
        let reporter = Reporter { controller: "marline.dev/controller".into(), instance: Some(identity.into()) };
        Self { cluster: cluster.clone(), recorder: Recorder::new(cluster.client.clone(), reporter) }
    }

    pub async fn verdict(&self, object: &ObjectReference, action: &str, verdict: &Verdict) {
        self.publish(object, action, verdict.ok, verdict.reason, &verdict.message).await;
    }

    /// Logs the Event too. One that cannot be written is not tried again, as its condition says the same.
    pub async fn publish(&self, object: &ObjectReference, action: &str, ok: bool, reason: &str, message: &str) {
        let name = [&object.namespace, &object.name].into_iter().flatten().cloned().collect::<Vec<_>>().join("/");
        tracing::info!("{} {name}: {message}", object.kind.as_deref().unwrap_or_default());
        let event = Event {
            type_: if ok { EventType::Normal } else { EventType::Warning },
            reason: reason.into(),
            note: Some(message[..message.floor_char_boundary(MAX_NOTE)].into()),
            action: action.into(),
            secondary: None,
        };
        if let Err(error) = self.recorder.publish(&event, object).await {
            self.cluster.complain("write Events", &error);
        }
    }
}
