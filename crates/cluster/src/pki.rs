//! Certificate authorities and the certificates that they sign. All keys are ECDSA P-256.

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::KeyUsagePurpose::{CrlSign, DigitalSignature, KeyCertSign};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use time::{Duration, OffsetDateTime};

use crate::Error;

const AUTHORITY_LIFE: Duration = Duration::days(3653);
const LEAF_LIFE: Duration = Duration::days(365);
/// Certificates start this early, for machines whose clocks are behind.
const BACKDATING: Duration = Duration::hours(1);

/// A certificate and its private key, in PEM. It has no `Debug`, so that it cannot end up in a log.
pub struct Credential {
    pub certificate: String,
    pub key: String,
}

/// Whom a certificate is for. To Kubernetes, `name` is the user.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub name: String,
    pub group: Option<String>,
    /// The DNS names and addresses that it may serve under.
    pub hosts: Vec<String>,
    /// Whether it may identify a client.
    pub client: bool,
}

impl Subject {
    pub fn client(name: &str, group: Option<&str>) -> Self {
        Self { name: name.into(), group: group.map(Into::into), hosts: Vec::new(), client: true }
    }

    pub fn server(name: &str, hosts: Vec<String>) -> Self {
        Self { name: name.into(), group: None, hosts, client: false }
    }

    fn parameters(&self, life: Duration) -> Result<CertificateParams, Error> {
        let mut parameters = CertificateParams::new(self.hosts.clone())?;
        parameters.distinguished_name = DistinguishedName::new();
        self.group
            .iter()
            .for_each(|group| parameters.distinguished_name.push(DnType::OrganizationName, group.as_str()));
        parameters.distinguished_name.push(DnType::CommonName, self.name.as_str());
        let now = OffsetDateTime::now_utc();
        (parameters.not_before, parameters.not_after) = (now - BACKDATING, now + life);
        Ok(parameters)
    }
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(name: &str) -> Result<Self, Error> {
        let mut parameters = Subject { name: name.into(), ..Subject::default() }.parameters(AUTHORITY_LIFE)?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.key_usages = vec![DigitalSignature, KeyCertSign, CrlSign];
        Ok(Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?))
    }

    pub fn credential(&self) -> Credential {
        Credential { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    pub fn issue(&self, subject: &Subject) -> Result<Credential, Error> {
        let (mut parameters, key) = (subject.parameters(LEAF_LIFE)?, KeyPair::generate()?);
        (parameters.is_ca, parameters.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        parameters.key_usages = vec![DigitalSignature];
        parameters.extended_key_usages.extend((!subject.hosts.is_empty()).then_some(ServerAuth));
        parameters.extended_key_usages.extend(subject.client.then_some(ClientAuth));
        Ok(Credential { certificate: parameters.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}
