//! A CA with its key, and the serving certificates that it signs.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;
use x509_parser::pem::parse_x509_pem;
use x509_parser::time::ASN1Time;

use super::cryptography;
use super::schedule::{BACKDATE, Validity};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Damaged(&'static str),
    #[error(transparent)]
    Signing(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

#[derive(Clone, PartialEq, Eq)]
pub struct Authority {
    /// Both in PEM.
    pub certificate: String,
    pub key: String,
    pub validity: Validity,
}

impl AsRef<Validity> for Authority {
    fn as_ref(&self) -> &Validity {
        &self.validity
    }
}

/// Every agent dials at once when the leader changes, and the default, P-384, takes ring many times as long.
fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl Authority {
    pub fn generate(now: SystemTime, lifetime: Duration) -> Result<Self, Error> {
        let validity = Validity {
            created: now,
            expires: now + lifetime,
        };
        let name = format!("seine-ca-{}", since_1970(now).as_secs());
        let mut params = params(&name, Vec::new(), validity)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = generate_key()?;
        // Read back, so that its times are rounded as every other replica will see them.
        Self::parse(
            params.self_signed(&key)?.pem().as_bytes(),
            key.serialize_pem().as_bytes(),
        )
    }

    pub fn parse(certificate: &[u8], key: &[u8]) -> Result<Self, Error> {
        const NO_CERTIFICATE: Error = Error::Damaged("the certificate cannot be read");
        const NO_KEY: Error = Error::Damaged("the key cannot be read");
        let (rest, pem) = parse_x509_pem(certificate).map_err(|_| NO_CERTIFICATE)?;
        let parsed = pem.parse_x509().map_err(|_| NO_CERTIFICATE)?;
        let certificate = str::from_utf8(certificate).map_err(|_| NO_CERTIFICATE)?;
        let key = str::from_utf8(key).map_err(|_| NO_KEY)?;
        let pair = KeyPair::from_pem(key).map_err(|_| NO_KEY)?;
        // The text is published as it is, so it may hold nothing else, least of all a key.
        let alone = certificate.starts_with("-----BEGIN CERTIFICATE-----");
        if !alone || !rest.trim_ascii().is_empty() || !parsed.is_ca() {
            return Err(Error::Damaged("the certificate is not that of one CA"));
        }
        if *parsed.public_key().subject_public_key.data != *pair.public_key_raw() {
            return Err(Error::Damaged("the key is not the certificate's"));
        }
        Ok(Self {
            certificate: format!("{}\n", certificate.trim_end()),
            key: key.to_owned(),
            validity: Validity {
                created: time(parsed.validity().not_before) + BACKDATE,
                expires: time(parsed.validity().not_after),
            },
        })
    }

    /// A certificate for `name` with a key of its own, which lasts as long as this CA.
    pub fn issue(&self, name: &str) -> Result<CertifiedKey, Error> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let mut params = params("seine-controller", vec![name.to_owned()], self.validity)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = generate_key()?;
        Ok(CertifiedKey::from_der(
            vec![params.signed_by(&key, &issuer)?.into()],
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            &cryptography(),
        )?)
    }
}

fn params(
    common_name: &str,
    dns_names: Vec<String>,
    validity: Validity,
) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(dns_names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    let epoch = rcgen::date_time_ymd(1970, 1, 1);
    params.not_before = epoch + since_1970(validity.created).saturating_sub(BACKDATE);
    params.not_after = epoch + since_1970(validity.expires);
    Ok(params)
}

fn since_1970(time: SystemTime) -> Duration {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default()
}

fn time(time: ASN1Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, UnixTime};

    use super::*;

    const NAME: &str = "seine.kube-system.svc";
    const MINUTE: Duration = Duration::from_secs(60);

    fn trusts(bundle: &[&Authority], served: &CertifiedKey, name: &str, at: SystemTime) -> bool {
        let text: String = bundle.iter().map(|ca| ca.certificate.as_str()).collect();
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(text.as_bytes()) {
            roots.add(certificate.unwrap()).unwrap();
        }
        let provider = Arc::new(cryptography());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
        let (name, at) = (name.try_into().unwrap(), since_1970(at));
        let (verifier, at) = (verifier.build().unwrap(), UnixTime::since_unix_epoch(at));
        let verdict = verifier.verify_server_cert(&served.cert[0], &[], &name, &[], at);
        verdict.is_ok()
    }

    #[test]
    fn a_serving_certificate_is_good_for_its_name_and_its_cas_life_on_a_slow_clock_too() {
        let now = SystemTime::now();
        let [ours, other] = [(); 2].map(|()| Authority::generate(now, 2 * MINUTE).unwrap());
        let served = ours.issue(NAME).unwrap();
        assert!(trusts(&[&other, &ours], &served, NAME, now + MINUTE));
        assert!(trusts(&[&ours], &served, NAME, now - 30 * MINUTE));
        assert!(!trusts(&[&ours], &served, NAME, now + 3 * MINUTE));
        assert!(!trusts(&[&ours], &served, "seine.default.svc", now));
        assert!(!trusts(&[&other], &served, NAME, now));
    }

    #[test]
    fn a_stored_ca_tells_when_it_was_made() {
        let created = SystemTime::UNIX_EPOCH + 30_000_000 * MINUTE;
        let expires = created + MINUTE;
        let authority = Authority::generate(created, MINUTE).unwrap();
        assert_eq!(authority.validity, Validity { created, expires });
    }

    #[test]
    fn a_damaged_ca_is_refused_with_the_reason() {
        let generate = |()| Authority::generate(SystemTime::now(), MINUTE).unwrap();
        let [ours, other] = [(); 2].map(generate);
        let (certificate, key) = (&ours.certificate, &ours.key);
        for (certificate, key, reason) in [
            (&certificate[..200], &key[..], "certificate cannot be read"),
            (certificate, "", "key cannot be read"),
            (certificate, &other.key, "not the certificate's"),
            (&format!("{certificate}{key}"), key, "not that of one CA"),
        ] {
            let error = Authority::parse(certificate.as_bytes(), key.as_bytes()).err();
            assert!(error.unwrap().to_string().contains(reason), "{reason}");
        }
    }
}
