//! Keeps the CAs renewed and published, and this replica's certificate signed by the right one.
//! Every replica does all of it, since admission must work with no leader.

mod authority;
mod bundle;
mod schedule;
mod secret;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use rustls::crypto::{CryptoProvider, ring};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use seine_api::protocol::{CA_CONFIG_MAP, server_name};
use seine_kubernetes::Retry;
use seine_model::WriteError;
use tokio::sync::watch;
use tokio::time::sleep;

use self::authority::Authority;
use self::bundle::{Copies, WEBHOOKS};
use self::schedule::Schedule;
use crate::request::Failure;
use crate::single;

const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// The schedule goes by the wall clock, which may be set while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// Bounds the rate of writes if something else keeps undoing them.
const SHORTEST_SLEEP: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read or write {0}")]
    Request(&'static str, #[source] Failure),
    #[error("cannot make a certificate")]
    Certificate(#[from] authority::Error),
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is what kube uses"
)]
pub fn cryptography() -> CryptoProvider {
    ring::default_provider()
}

/// The certificate that this replica shows. Until it has one, no handshake succeeds.
#[derive(Clone, Debug)]
pub struct Certificate(watch::Receiver<Option<Issued>>);

#[derive(Debug)]
struct Issued {
    key: Arc<CertifiedKey>,
    /// Its CA's certificate.
    issuer: String,
    expires: SystemTime,
}

impl Certificate {
    pub fn is_valid(&self) -> bool {
        let issued = self.0.borrow();
        (issued.as_ref()).is_some_and(|issued| SystemTime::now() < issued.expires)
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.borrow().as_ref().map(|issued| issued.key.clone())
    }
}

pub struct Renewal {
    client: Client,
    namespace: String,
    schedule: Schedule,
    /// As last read from the Secret.
    authorities: Vec<Authority>,
    /// Whether every copy of the bundle has been seen to hold those.
    published: bool,
    issued: watch::Sender<Option<Issued>>,
}

impl Renewal {
    pub fn new(client: Client, namespace: &str, lifetime: Duration) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            schedule: Schedule { lifetime },
            authorities: Vec::new(),
            published: false,
            issued: watch::Sender::new(None),
        }
    }

    pub fn certificate(&self) -> Certificate {
        Certificate(self.issued.subscribe())
    }

    pub async fn run(mut self) -> Infallible {
        let (client, namespace) = (&self.client, &self.namespace);
        let mut secret =
            single::watch::<Secret>(Api::namespaced(client.clone(), namespace), secret::NAME);
        let mut config_map =
            single::watch::<ConfigMap>(Api::namespaced(client.clone(), namespace), CA_CONFIG_MAP);
        let mut mutating =
            single::watch::<MutatingWebhookConfiguration>(Api::all(client.clone()), WEBHOOKS);
        let mut validating =
            single::watch::<ValidatingWebhookConfiguration>(Api::all(client.clone()), WEBHOOKS);
        let mut retry = Retry::default();
        loop {
            let started = SystemTime::now();
            let shared = self.share().await;
            // Also without the API server: what was published before is enough to go on.
            let pause = match self.sign().and(shared) {
                Ok(()) => {
                    retry.succeeded();
                    LONGEST_SLEEP
                }
                Err(error) => {
                    let raced = matches!(error, Error::Request(_, Failure::Conflict));
                    let error = WriteError::from(error);
                    if !raced && retry.is_news(&error) {
                        tracing::warn!(%error, "cannot keep the certificates current; will retry");
                    }
                    retry.pause()
                }
            };
            sleep(SHORTEST_SLEEP).await;
            let change = self.schedule.next_change(&self.authorities, started);
            let left = change.map(|at| at.duration_since(SystemTime::now()).unwrap_or_default());
            tokio::select! {
                () = sleep(left.unwrap_or(pause).min(pause)) => {}
                _ = secret.next() => {}
                _ = config_map.next() => {}
                _ = mutating.next() => {}
                _ = validating.next() => {}
            }
        }
    }

    async fn share(&mut self) -> Result<(), Error> {
        let copies = Copies::read(&self.client, &self.namespace).await;
        let secrets = Api::namespaced(self.client.clone(), &self.namespace);
        let authorities = secret::load(&secrets, self.schedule).await?;
        self.published &= authorities == self.authorities;
        self.authorities = authorities;
        let certificates = self.authorities.iter().map(|ca| ca.certificate.as_str());
        copies.publish(&certificates.collect::<String>()).await?;
        self.published = true;
        Ok(())
    }

    fn sign(&self) -> Result<(), Error> {
        let now = SystemTime::now();
        let Some(signer) = self.schedule.signer(&self.authorities, now) else {
            return Ok(());
        };
        let keep = self.issued.borrow().as_ref().is_some_and(|issued| {
            let mut authorities = self.authorities.iter();
            let usable =
                now < issued.expires && authorities.any(|ca| ca.certificate == issued.issuer);
            issued.issuer == signer.certificate || (usable && !self.published)
        });
        if !keep {
            let expires = signer.validity.expires;
            self.issued.send_replace(Some(Issued {
                key: Arc::new(signer.issue(&server_name(&self.namespace))?),
                issuer: signer.certificate.clone(),
                expires,
            }));
            let expires = Timestamp::try_from(expires).unwrap_or(Timestamp::MAX);
            tracing::info!(%expires, "signed a serving certificate");
        }
        Ok(())
    }
}
