//! Warnings on objects, for what a user must act on.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

const MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Warning {
    pub about: ObjectReference,
    pub reason: String,
    pub message: String,
    pub component: &'static str,
    /// The Node that it comes from, for an agent's.
    pub host: Option<String>,
}

impl Warning {
    pub async fn publish(mut self, client: Client) -> kube::Result<()> {
        // Where Kubernetes keeps the Events of objects that have no Namespace.
        let namespace = self.about.namespace.as_deref().unwrap_or("default");
        let events = Api::<Event>::namespaced(client, namespace);
        let now = Time(Timestamp::now());
        (self.message).truncate(self.message.floor_char_boundary(MESSAGE_BYTES));
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", self.component)),
                ..ObjectMeta::default()
            },
            involved_object: self.about,
            type_: Some("Warning".to_owned()),
            reason: Some(self.reason),
            message: Some(self.message),
            source: Some(EventSource {
                component: Some(self.component.to_owned()),
                host: self.host,
            }),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..Event::default()
        };
        events
            .create(&PostParams::default(), &event)
            .await
            .map(drop)
    }
}
