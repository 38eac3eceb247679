//! The cluster's certificate authority, and the credentials that it issues.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use serde_json::json;

use crate::error::Context;
use crate::site::Site;
use crate::{Result, files};

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

/// A user, as the API server will see it.
pub struct Identity<'a> {
    pub user: &'a str,
    pub group: &'a str,
}

pub const ADMIN: Identity = Identity {
    user: "admin",
    group: "system:masters",
};

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "seine-lab");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn new_key() -> Result<KeyPair> {
    KeyPair::generate().could_not("generate a key")
}

impl Authority {
    pub fn create(site: Site) -> Result<()> {
        let key = new_key()?;
        let certificate = authority_params()
            .self_signed(&key)
            .could_not("make the CA")?;
        files::write(site.path("ca.key"), key.serialize_pem())?;
        files::write(site.path("ca.crt"), certificate.pem())
    }

    pub fn load(site: Site) -> Result<Self> {
        let key = KeyPair::from_pem(&files::read_text(site.path("ca.key"))?);
        Ok(Self {
            issuer: Issuer::new(authority_params(), key.could_not("read the CA's key")?),
            certificate: files::read_text(site.path("ca.crt"))?,
        })
    }

    /// Writes `NAME.crt` and `NAME.key` in `dir`, and `ca.crt`. `hosts` are the names and
    /// addresses that it may serve.
    pub fn issue(
        &self,
        dir: &Path,
        name: &str,
        identity: &Identity,
        hosts: Vec<String>,
    ) -> Result<()> {
        let action = format!("issue a certificate for {}", identity.user);
        let mut params = CertificateParams::new(hosts).could_not(&action)?;
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::CommonName, identity.user);
        params
            .distinguished_name
            .push(DnType::OrganizationName, identity.group);
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ClientAuth,
            ExtendedKeyUsagePurpose::ServerAuth,
        ];
        let key = new_key()?;
        let certificate = params.signed_by(&key, &self.issuer).could_not(&action)?;
        files::write(dir.join("ca.crt"), &self.certificate)?;
        files::write(dir.join(format!("{name}.crt")), certificate.pem())?;
        files::write(dir.join(format!("{name}.key")), key.serialize_pem())
    }

    /// Writes `NAME.conf` in `dir`, with its credentials beside it.
    pub fn kubeconfig(
        &self,
        dir: &Path,
        name: &str,
        identity: &Identity,
        server: &str,
    ) -> Result<()> {
        self.issue(dir, name, identity, Vec::new())?;
        let embedded = |file: String| files::read(dir.join(file)).map(|pem| BASE64.encode(pem));
        let cluster =
            json!({"server": server, "certificate-authority-data": embedded("ca.crt".into())?});
        let user = json!({
            "client-certificate-data": embedded(format!("{name}.crt"))?,
            "client-key-data": embedded(format!("{name}.key"))?,
        });
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "seine-lab", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": "seine-lab", "context": {"cluster": "seine-lab", "user": name}}],
            "current-context": "seine-lab",
        });
        files::write_json(&dir.join(format!("{name}.conf")), &config)
    }
}

/// Writes the key pair that signs ServiceAccount tokens, as `tokens.key` and `tokens.pub`.
pub fn write_token_keys(dir: &Path) -> Result<()> {
    let key = new_key()?;
    files::write(dir.join("tokens.key"), key.serialize_pem())?;
    files::write(dir.join("tokens.pub"), key.public_key_pem())
}
